"""Queues a step on the device and returns at once, with a handle on its result."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cypris_kernels import cpu
from cypris_kernels.compiling import compiling_only
from cypris_proto.description import Sizes
from cypris_proto.sampling import Sampling
from cypris_proto.worker_messages import NewRow, Prepare, Prepared, Step, StepResult
from cypris_workers.layers.attention import Batch
from cypris_workers.models.causal_lm import Model
from cypris_workers.progress import progress_bar
from cypris_workers.runner.buckets import Buckets, step_buckets
from cypris_workers.runner.feedback import Feedback
from cypris_workers.runner.graphs import Graphs, reserve_scratch
from cypris_workers.runner.inputs import ForwardShape, StepInputs
from cypris_workers.runner.kv_store import KVStore
from cypris_workers.runner.memory import scratch_bytes
from cypris_workers.runner.outputs import Outputs, PendingOutputs
from cypris_workers.runner.rows import Rows
from cypris_workers.runner.scores import LINES_AT_ONCE
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.tables import Block
from cypris_workers.runner.transfer import reserve_pinned


class SampleShape(NamedTuple):
    lines: int
    chained: bool  # Whether any of them has a chain of samplers.


@dataclass(frozen=True)
class PendingResult:
    outputs: PendingOutputs | None  # Only the sampling rank has any.
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        return self.outputs.read() if self.outputs else StepResult([])


class Runner:
    def __init__(self, model: Model, setup: Setup, sizes: Sizes) -> None:
        config, peers, device = setup.config, setup.peers, setup.device
        self._model, self._setup, self._sizes, self._peers = model, setup, sizes, peers
        self._on_gpu = device.type == "cuda"
        self._rows = Rows(sizes, len(setup.grouping.groups))
        self._outputs = Outputs(setup, self._rows, self._logits, sizes.lines) if peers.is_last else None
        self._feedback = Feedback(peers, self._rows) if peers.is_first and not peers.is_last else None
        block = Block(self._rows.tables + (self._outputs.tables if self._outputs else []), device)
        self.kv_store = KVStore(setup, sizes, self._rows.page_tables.device)
        model.prepare(sizes.max_model_len, device, setup.dtype)
        self._angles = config.angle_tables(sizes.max_model_len, device)
        self._inputs = StepInputs(sizes, setup.heads, setup.grouping, self._rows, block)
        self._hidden = torch.zeros(sizes.step_tokens, config.hidden, dtype=setup.dtype, device=device)
        self._token_buckets, self._sequence_buckets = step_buckets(sizes.step_tokens, sizes.rows)
        self._graphs = Graphs()

    @torch.inference_mode()
    def run(self, step: Step) -> PendingResult:
        shape = self._take_in(step)
        if not self._peers.is_first:
            if self._outputs:
                self._outputs.await_feeding(step)
            self._peers.receive(self._hidden[: shape.tokens])
        buckets = self._token_buckets if shape.has_runs else self._sequence_buckets
        self._graphs.run(self._forward, shape._replace(tokens=self._pad(shape.tokens, buckets)))
        outputs = done = None
        if self._outputs:
            if samples := sum(step.samples):
                self._outputs.masks.fill(step)
                lines = self._pad(samples, self._sequence_buckets)
                self._graphs.run(self._sample, SampleShape(lines, self._outputs.needs_chains(step)))
            outputs = self._outputs.finish(step, self._hidden)
        else:
            self._peers.send_on(self._hidden[: shape.tokens])
        if self._feedback:
            self._feedback.expect(step)
        if self._on_gpu:
            done = torch.cuda.Event(blocking=not step.new_rows)  # Waking from sleep would cost a first token 0.4 ms.
            done.record()
        return PendingResult(outputs, done)

    def prepare(self, order: Prepare, report: Callable[[Prepared], None]) -> None:
        if self._outputs and not self._peers.index:
            self._outputs.matchers.prepare(order, report)

    @torch.inference_mode()
    def compile_kernels(self) -> None:
        """Go through every shape, so that nothing compiles or loads later. The weights' values do not matter."""
        if not self._on_gpu:
            with progress_bar("Compiling kernels", 1):
                cpu.library()
            return
        jobs = self._every_shape()
        with progress_bar("Compiling kernels", len(jobs)) as advance, self._peers.muted(), compiling_only():
            for function, shape in jobs:
                function(shape)
                advance(1)
            for lines in Buckets(min(LINES_AT_ONCE, len(self._hidden))).sizes if self._outputs else ():
                self._model.logits(self._hidden[:lines].clone())

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Before any step, on all ranks at once. No other thread may use the device meanwhile."""
        self.kv_store.fill_out()
        if self._on_gpu:
            reserve_pinned(max(2**17, 16 * self._rows.tokens.shape[1]))  # The inputs, or the changes for one prompt.
            in_graphs, outside = scratch_bytes(self._setup, self._sizes)
            if self._setup.graphs:
                self._capture_graphs(in_graphs)
            reserve_scratch(outside)
        self.run(self._trial_step()).wait()

    def _take_in(self, step: Step) -> ForwardShape:
        if step.swaps:
            self.kv_store.swap(step.swaps)
        self._rows.apply(step)
        if self._feedback:
            self._feedback.collect(step)
        if self._outputs and step.new_rows:
            self._outputs.add(step.new_rows)
        return self._inputs.upload(step)

    def _capture_graphs(self, scratch: int) -> None:
        with progress_bar("Capturing graphs", len(jobs := self._every_shape())) as advance:
            if self._peers.links.stage:  # NCCL connects a route when a size first needs it, which no capture allows.
                for function, shape in jobs:
                    function(shape)
                torch.cuda.empty_cache()
            self._graphs.reserve(scratch)
            for function, shape in jobs:
                self._graphs.capture(function, shape)
                advance(1)

    def _every_shape(self) -> list[tuple[Callable[[Any], None], object]]:
        """Sampling comes first, since the chains' kernel takes the longest to compile."""
        jobs: list[tuple[Callable[[Any], None], object]] = [
            (self._sample, SampleShape(size, chained))
            for size in reversed(self._sequence_buckets.sizes)
            for chained in (True, False)
            if self._outputs
        ]
        return jobs + [
            (self._forward, ForwardShape(size, has_runs, has_prefixes))
            for has_runs, buckets in ((True, self._token_buckets), (False, self._sequence_buckets))
            for size in reversed(buckets.sizes)
            for has_prefixes in sorted({False, self._inputs.shares_prefixes})
        ]

    def _pad(self, size: int, buckets: Buckets) -> int:
        return buckets.fit(size) if self._on_gpu else size

    def _forward(self, shape: ForwardShape) -> None:
        token_ids, tokens = self._inputs.advance(shape.tokens)
        work, runs, store = self._inputs.work(shape), self._inputs.runs(shape), self.kv_store
        batch = Batch(token_ids, tokens, work, store.caches, self._angles, store.states, runs)
        self._model.forward(batch, self._hidden[: shape.tokens])

    def _sample(self, shape: SampleShape) -> None:
        assert self._outputs
        rows, last_tokens = self._inputs.samples(shape.lines)
        self._outputs.sample(self._hidden[last_tokens], rows, shape.chained)

    def _logits(self, stream: torch.Tensor, rows: torch.Tensor | None = None) -> torch.Tensor:
        return self._model.logits(stream)

    def _trial_step(self) -> Step:
        """A short request on the padding page that takes the optional paths around the graphs."""
        count = min(2, len(self._hidden))
        sampling = Sampling(repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1)
        new = NewRow(0, array("i", [0] * count).tobytes(), count, 0, sampling)
        swaps = [(0, 0, 0)] if self._sizes.host_pages else []
        return Step([new], [(0, 0, 0, 0)], rows=[0], counts=[count], samples=[True], swaps=swaps)
