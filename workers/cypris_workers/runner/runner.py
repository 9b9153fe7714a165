"""Queues a step on the device and returns at once, with a handle on its result."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cypris_kernels import cpu
from cypris_kernels.attention.tiles import Heads
from cypris_kernels.compiling import compiling_only
from cypris_proto.description import Sizes
from cypris_proto.sampling import Sampling
from cypris_proto.worker_messages import NewRow, Step, StepResult
from cypris_workers.layers.attention import Batch
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.llama import CausalLM
from cypris_workers.progress import progress_bar
from cypris_workers.runner.buckets import Buckets
from cypris_workers.runner.graphs import Graphs
from cypris_workers.runner.inputs import ForwardShape, StepInputs
from cypris_workers.runner.kv_store import allocate_caches, group_layers
from cypris_workers.runner.rows import Rows
from cypris_workers.runner.sampler import Sampler
from cypris_workers.runner.scores import LINES_AT_ONCE, PendingScores, Scorer
from cypris_workers.runner.tables import Block
from cypris_workers.runner.transfer import download, reserve_pinned


@dataclass(frozen=True)
class PendingResult:
    samples: list[bool]
    picked: Tensor
    scores: PendingScores
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        picked = iter(self.picked.tolist())
        tokens = [[next(picked)] if samples else [] for samples in self.samples]
        return StepResult(tokens, self.scores.read_sampled(), self.scores.read_prompts())


class Runner:
    def __init__(self, model: CausalLM, config: DecoderConfig, sizes: Sizes, dtype: torch.dtype) -> None:
        device = next(model.parameters()).device
        self._model, self._on_gpu = model, device.type == "cuda"
        self._rows = Rows(sizes, len(group_layers(config.windows)))
        self._sampler = Sampler(self._rows, config.vocab_size)
        block = Block(self._rows.tables + self._sampler.tables, device)
        self._caches = allocate_caches(config, sizes, dtype, self._rows.page_tables.device)
        self._angles = config.rotary.table(config.head_size, sizes.max_model_len, device)
        heads = Heads(config.heads, config.kv_heads, config.head_size, dtype.itemsize)
        self._inputs = StepInputs(sizes, heads, config.windows, self._rows, block)
        self._scorer = Scorer(self._rows, model.logits)

        sequences = self._inputs.most_sequences
        self._hidden = torch.zeros(sizes.step_tokens, config.hidden, dtype=dtype, device=device)
        self._logits = torch.empty(sequences, config.vocab_size, dtype=dtype, device=device)
        self._picked = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._sequence_buckets = Buckets(sequences)
        self._token_buckets = Buckets(sizes.step_tokens, smallest=16, grain=32)
        self._graphs = Graphs()

    @torch.inference_mode()
    def run(self, step: Step) -> PendingResult:
        self._rows.apply(step)
        if step.new_rows:
            self._sampler.add(step.new_rows)
            self._scorer.add(step.new_rows)
        shape = self._inputs.upload(step)
        buckets = self._token_buckets if shape.has_runs else self._sequence_buckets
        self._graphs.run(self._forward, shape._replace(tokens=self._pad(shape.tokens, buckets)))
        if samples := sum(step.samples):
            self._graphs.run(self._sample, self._pad(samples, self._sequence_buckets))
        picked = download(self._picked[:samples])
        scores = self._scorer.score(step, self._hidden, self._logits, self._picked)
        done = None
        if self._on_gpu:
            done = torch.cuda.Event(blocking=not step.new_rows)  # Waking from sleep would cost a first token 0.4 ms.
            done.record()
        return PendingResult(step.samples, picked, scores, done)

    @torch.inference_mode()
    def compile_kernels(self) -> None:
        """Go through every shape, so that nothing compiles or loads later. The weights' values do not matter."""
        if not self._on_gpu:
            with progress_bar("Compiling kernels", 1):
                cpu.library()
            return
        with progress_bar("Compiling kernels", len(jobs := self._every_shape())) as advance, compiling_only():
            for function, shape in jobs:
                function(shape)
                advance(1)
            for lines in Buckets(min(LINES_AT_ONCE, len(self._hidden))).sizes:
                self._model.logits(self._hidden[:lines].clone())
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def warm_up(self, *, graphs: bool) -> None:
        """After `compile_kernels` and before any step. No other thread may use the device meanwhile."""
        if self._on_gpu:
            reserve_pinned(max(2**17, 16 * self._rows.tokens.shape[1]))  # The inputs, or the changes for one prompt.
        if self._on_gpu and graphs:
            with progress_bar("Capturing graphs", len(jobs := self._every_shape())) as advance:
                for function, shape in jobs:
                    self._graphs.capture(function, shape)
                    advance(1)
        self.run(self._trial_step()).wait()

    def _every_shape(self) -> list[tuple[Callable[[Any], None], object]]:
        """The largest first, as graphs want them."""
        jobs: list[tuple[Callable[[Any], None], object]] = [
            (self._forward, ForwardShape(size, has_runs, has_prefixes))
            for has_runs, buckets in ((True, self._token_buckets), (False, self._sequence_buckets))
            for size in reversed(buckets.sizes)
            for has_prefixes in sorted({False, self._inputs.shares_prefixes})
        ]
        return jobs + [(self._sample, size) for size in reversed(self._sequence_buckets.sizes)]

    def _pad(self, size: int, buckets: Buckets) -> int:
        return buckets.fit(size) if self._on_gpu else size

    def _forward(self, shape: ForwardShape) -> None:
        token_ids, tokens = self._inputs.advance(shape.tokens)
        batch = Batch(token_ids, tokens, self._inputs.work(shape), self._caches, self._angles)
        self._model.forward(batch, self._hidden[: shape.tokens])

    def _sample(self, count: int) -> None:
        rows, last_tokens = self._inputs.samples(count)
        self._logits[:count] = self._model.logits(self._hidden[last_tokens])
        self._sampler.sample(self._picked[:count], self._logits[:count], rows)

    def _trial_step(self) -> Step:
        """A short request on the padding page that takes the optional paths around the graphs."""
        count = min(2, len(self._hidden))
        sampling = Sampling(repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1)
        new = NewRow(0, array("i", [0] * count).tobytes(), count, 0, sampling)
        return Step([new], [(0, 0, 0, 0)], rows=[0], counts=[count], samples=[True])
