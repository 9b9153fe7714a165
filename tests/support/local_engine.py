"""The real scheduler and the real runner in one process, with steps overlapped as the core overlaps them."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import torch
from msgspec.structs import replace

from cypris_engine.adapters.slots import AdapterSlots
from cypris_engine.admission import find_misuse
from cypris_engine.cache.kv_cache import KVCache
from cypris_engine.drafting.drafting import drafting_for
from cypris_engine.request import Request
from cypris_engine.scheduling.lookahead import MOST_STEPS
from cypris_engine.scheduling.scheduler import Scheduler
from cypris_proto.adapters import Adapter, AdapterSource
from cypris_proto.config import ParallelConfig
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_workers.runner.start import load_runner, warm_up
from tests.support.loaded import describe, open_loader
from tests.support.threaded_ranks import ThreadedRanks

SMALL = Sizes(max_model_len=256, rows=4, step_tokens=48, page_size=16, pages=128)


@dataclass
class Result:
    tokens: list  # Prompt and output.
    scores: list = field(default_factory=list)
    finish: str | None = None
    cached_tokens: int = 0
    error: str | None = None
    mus: list = field(default_factory=list)
    vector: torch.Tensor | None = None

    def errors_against(self, logprobs):
        """Our reported logprobs minus the reference's, for the scored tokens and their alternatives."""
        lines, tokens = logprobs[-len(self.scores) :], self.tokens[-len(self.scores) :]
        ids = torch.tensor([[token, *score.top_ids] for token, score in zip(tokens, self.scores, strict=True)])
        return torch.tensor([[score.logprob, *score.top_logprobs] for score in self.scores]) - lines.gather(1, ids)


class LocalEngine:
    def __init__(self, folder, sizes=SMALL, graphs=True, peers=None, **options):
        loader = open_loader(folder, peers, enforce_eager=not graphs, **options)
        sizes = self._schedule_for([loader], sizes)
        self.runner = load_runner(loader, sizes)
        warm_up(self.runner, loader.tower)
        self.model, self._libraries = self.runner.network.model, [loader.open_library()]

    def _schedule_for(self, loaders, sizes):
        """Returns the sizes, with those that the model decides."""
        described = list(map(describe, loaders))
        self.description = replace(described[0], ranks=[each.ranks[0] for each in described])
        options, self._adapter_ids = loaders[0].engine, count(1)
        state_pages = self.description.state_pages(sizes.page_size)
        sizes = replace(sizes, state_pages=state_pages, drafts=options.speculation.drafts)
        self._sizes, self._options, self._has_bank = sizes, options, bool(loaders[0].bank)
        self.start_afresh()
        return sizes

    def start_afresh(self, **smaller):
        """A new scheduler, with an empty cache and perhaps smaller sizes, drives the same runner."""
        sizes = replace(self._sizes, **smaller)
        self.drafting = drafting_for(self._options.speculation, self.description, sizes)
        slots = AdapterSlots(self._options.adapters) if self._has_bank else None
        cache, images = KVCache(sizes, self.description.layer_groups), self.description.abilities.images
        self.scheduler = Scheduler(sizes, cache, slots, self.drafting, images)

    def load_adapter(self, path, kind="lora"):
        """Returns it, for `generate`."""
        number, source = next(self._adapter_ids), AdapterSource(kind, "adapter", str(path))
        descriptions = [library.load(number, source) for library in self._libraries]
        return Adapter(number, source, descriptions[0])

    def start(self, step):
        """Returns a function that waits for the result."""
        return self.runner.run(step).wait

    def generate(self, prompts, max_tokens, sampling, adapters=None, **fields):
        """`sampling` is one for all prompts, or a list. `adapters` has one or None for each."""
        samplings = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
        specs = [
            TokenRequest(index, prompt, len(prompt), max_tokens, own, **fields)
            for index, (prompt, own) in enumerate(zip(prompts, samplings, strict=True))
        ]
        return self.serve(specs, adapters=adapters)

    def serve(self, specs, images=(), adapters=None):
        """Their ids count from 0. `images` are all that they use."""
        held = {image.digest: image for image in images}
        for spec in specs:
            assert not (fault := find_misuse(spec, self.description.abilities, held)), fault
            self.scheduler.add(Request(b"", spec, adapters[spec.id] if adapters else None, held))
        results, under_way = [Result(list(spec.tokens)) for spec in specs], deque()
        while True:
            while len(under_way) < MOST_STEPS and (step := self.scheduler.schedule()):
                under_way.append(self.start(step))
            if not under_way:
                return results
            for _, output in self.scheduler.update(under_way.popleft()()):
                result = results[output.id]
                result.tokens += output.tokens
                result.scores += (output.prompt_scores or []) + (output.scores or [])
                if output.vector:
                    result.vector = torch.frombuffer(bytearray(output.vector), dtype=torch.float32)
                result.mus += output.mirostat_mus or []
                result.finish, result.error, result.cached_tokens = output.finish, output.error, output.cached_tokens


class RanksEngine(LocalEngine):
    def __init__(self, folder, tensor, stages=1, layers=None, sizes=SMALL, **options):
        config = ParallelConfig(tensor_parallel_size=tensor, pipeline_parallel_size=stages, pipeline_layers=layers)
        self._ranks, self._sampling_rank, sizes = (
            ThreadedRanks(config),
            config.sampling_rank,
            replace(sizes, stages=stages),
        )
        loaders = [open_loader(folder, peers, **options) for peers in self._ranks.peers]
        sizes = self._schedule_for(loaders, sizes)
        self.runners = [load_runner(loader, sizes) for loader in loaders]
        jobs = [partial(warm_up, runner, loader.tower) for runner, loader in zip(self.runners, loaders, strict=True)]
        for warmed in self._ranks.start(jobs):
            warmed.result()
        self.model, self._libraries = self.runners[0].network.model, [loader.open_library() for loader in loaders]

    def start(self, step):
        results = self._ranks.start([lambda runner=runner: runner.run(step).wait() for runner in self.runners])
        return lambda: [result.result() for result in results][self._sampling_rank]
