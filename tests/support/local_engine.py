"""The real scheduler and the real runner in one process, with steps overlapped as the core overlaps them."""

from collections import deque
from dataclasses import dataclass, field

import torch

from cypris_engine.kv_cache import KVCache
from cypris_engine.lookahead import MOST_STEPS
from cypris_engine.request import Request
from cypris_engine.scheduler import Scheduler
from cypris_proto.config import ModelConfig
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_workers.loader import Loader
from cypris_workers.worker import start_runner

SMALL = Sizes(max_model_len=256, rows=4, step_tokens=48, page_size=16, pages=128)


@dataclass
class Result:
    tokens: list  # Prompt and output.
    scores: list = field(default_factory=list)
    finish: str | None = None
    cached_tokens: int = 0

    def errors_against(self, logprobs):
        """Our reported logprobs minus the reference's, for the scored tokens and their alternatives."""
        lines, tokens = logprobs[-len(self.scores) :], self.tokens[-len(self.scores) :]
        ids = torch.tensor([[token, *score.top_ids] for token, score in zip(tokens, self.scores, strict=True)])
        return torch.tensor([[score.logprob, *score.top_logprobs] for score in self.scores]) - lines.gather(1, ids)


class LocalEngine:
    def __init__(self, folder, sizes=SMALL, graphs=True, **options):
        loader = Loader(ModelConfig(model=str(folder), **options))
        self.description = loader.describe()
        self.runner = start_runner(loader, sizes, graphs=graphs)
        self.model = self.runner._model
        self.scheduler = Scheduler(sizes, KVCache(sizes.pages, sizes.page_size, self.description.layer_groups))

    def generate(self, prompts, max_tokens, sampling):
        """`sampling` is one for all prompts, or a list."""
        samplings = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
        for index, (prompt, own) in enumerate(zip(prompts, samplings, strict=True)):
            self.scheduler.add(Request(b"", TokenRequest(index, prompt, len(prompt), max_tokens, own)))
        results, under_way = [Result(list(prompt)) for prompt in prompts], deque()
        while True:
            while len(under_way) < MOST_STEPS and (step := self.scheduler.schedule()):
                under_way.append(self.runner.run(step))
            if not under_way:
                return results
            for _, output in self.scheduler.update(under_way.popleft().wait()):
                result = results[output.id]
                result.tokens += output.tokens
                result.scores += (output.prompt_scores or []) + (output.scores or [])
                result.finish, result.cached_tokens = output.finish, output.cached_tokens
