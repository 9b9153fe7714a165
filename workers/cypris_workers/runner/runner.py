"""Queues a step on the device and returns at once, with a handle on its result."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cypris_kernels import cpu
from cypris_kernels.compiling import compiling_only
from cypris_proto.description import Sizes
from cypris_proto.pooling import Pool
from cypris_proto.sampling import Sampling
from cypris_proto.worker_messages import NewRow, Prepare, Prepared, Step, StepResult
from cypris_workers.adapters.bank import AdapterBank
from cypris_workers.layers.batch import Batch
from cypris_workers.models.model import Model
from cypris_workers.pooling.pooler import PendingVectors, Pooler
from cypris_workers.progress import progress_bar
from cypris_workers.runner.inputs.annotations import marks_for
from cypris_workers.runner.inputs.image_features import Features
from cypris_workers.runner.inputs.layout import layout_of
from cypris_workers.runner.inputs.step_inputs import ForwardShape, StepInputs
from cypris_workers.runner.launching.buckets import Buckets, step_buckets
from cypris_workers.runner.launching.graphs import Graphs, Job, reserve_scratch
from cypris_workers.runner.launching.transfer import reserve_pinned
from cypris_workers.runner.memory import scratch_bytes
from cypris_workers.runner.pipeline import Feedback
from cypris_workers.runner.setup import Setup
from cypris_workers.runner.state.kv_store import KVStore
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import Block
from cypris_workers.sampling.outputs import Outputs, PendingOutputs
from cypris_workers.sampling.scores import LINES_AT_ONCE
from cypris_workers.speculation.drafter import Drafter, Host
from cypris_workers.vision.tower import Tower


class SampleShape(NamedTuple):
    lines: int
    chained: bool  # Whether any of them has a chain of samplers.
    adapted: bool


@dataclass(frozen=True)
class PendingResult:
    rows: int  # That it answers for.
    outputs: PendingOutputs | None  # Only the sampling rank has any.
    vectors: PendingVectors | None
    done: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        result = self.outputs.read() if self.outputs else StepResult([[]] * self.rows)
        if self.vectors:
            result.vectors = self.vectors.read()
        return result


class Runner:
    def __init__(
        self,
        model: Model,
        setup: Setup,
        sizes: Sizes,
        bank: AdapterBank | None,
        drafter: Drafter | None,
        tower: Tower | None,
    ) -> None:
        config, peers, device = setup.config, setup.peers, setup.device
        self._model, self._setup, self._sizes, self._peers = model, setup, sizes, peers
        self._bank, self._drafter, self._on_gpu = bank, drafter, device.type == "cuda"
        self._rows = Rows(sizes, len(setup.grouping.groups))
        self._reports = peers.is_last and not peers.index
        samples, pools = peers.is_last and config.generates, peers.is_last and setup.recipe
        self._outputs = Outputs(setup, self._rows, self._logits, sizes.lines) if samples else None
        self._feedback = Feedback(peers, self._rows) if peers.is_first and not peers.is_last else None
        if bank:
            bank.allocate(sizes, device)
        block = Block([table for part in (self._rows, self._outputs, bank) if part for table in part.tables], device)
        self.kv_store = KVStore(setup, sizes, self._rows.page_tables.device)
        model.prepare(sizes.max_model_len, device, setup.dtype)
        self._angles = config.angle_tables(sizes.max_model_len, device)
        self._inputs = StepInputs(sizes, setup.heads, setup.grouping, self._rows, block)
        self._features = Features(tower, setup, sizes) if tower else None
        self._marks = marks_for(setup, sizes, self._rows, self._features)
        self._hidden = torch.zeros(sizes.step_tokens, config.hidden, dtype=setup.dtype, device=device)
        self._token_buckets, self._sequence_buckets = step_buckets(sizes.step_tokens, sizes.lines)
        self._graphs, self._kv_stores = Graphs(), [self.kv_store]
        self._pooler = Pooler(model, setup, sizes, self._rows, self._hidden, self._graphs) if pools else None
        if drafter:
            assert self._outputs
            drafter.allocate(Host(sizes, setup.vocabulary, self._rows, block, self._outputs, self._graphs))
            self._kv_stores += [drafter.kv_store] if drafter.kv_store else []

    @torch.inference_mode()
    def run(self, step: Step) -> PendingResult:
        shape = self._take_in(step)
        if not self._peers.is_first:
            if self._outputs:
                self._outputs.await_feeding(step)
            self._peers.receive(self._hidden[: shape.tokens])
        buckets = self._token_buckets if shape.has_runs else self._sequence_buckets
        self._graphs.run(self._forward, shape._replace(tokens=buckets.pad(shape.tokens, self._setup.device)))
        vectors, outputs, done = self._pooler.finish(step) if self._pooler else None, None, None
        if self._outputs:
            if samples := sum(step.samples) + sum(step.drafts):
                self._outputs.masks.fill(step)
                lines = self._sequence_buckets.pad(samples, self._setup.device)
                self._graphs.run(self._sample, SampleShape(lines, self._outputs.needs_chains(step), shape.adapted))
            outputs = self._outputs.finish(step, self._hidden)
        elif not self._peers.is_last:
            self._peers.send_on(self._hidden[: shape.tokens])
        if self._feedback:
            self._feedback.expect(step)
        if self._on_gpu:
            done = torch.cuda.Event(blocking=not step.new_rows)  # Waking from sleep would cost a first token 0.4 ms.
            done.record()
        return PendingResult(len(step.rows) * self._reports, outputs, vectors, done)

    def prepare(self, order: Prepare, report: Callable[[Prepared], None]) -> None:
        if self._outputs and not self._peers.index:
            self._outputs.matchers.prepare(order, report)

    def allocate_swap_space(self) -> None:
        for store in self._kv_stores:
            store.allocate_swap_space()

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
                self._logits(self._hidden[:lines].clone(), None)
                if self._bank:
                    self._logits(self._hidden[:lines].clone(), self._inputs.samples(1)[0].repeat(lines))

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Before any step, on all ranks at once. No other thread may use the device meanwhile."""
        for store in self._kv_stores:
            store.fill_out()
        if self._on_gpu:
            reserve_pinned(max(2**17, 16 * self._rows.tokens.shape[1]))  # The inputs, or the changes for one prompt.
            in_graphs, outside = scratch_bytes(self._setup, self._sizes)
            if self._setup.graphs:
                self._capture_graphs(in_graphs)
            reserve_scratch(outside + (self._features.tower.scratch_bytes if self._features else 0))
        if self._features:
            self._features.tower.warm_up()
        for step in self._trial_steps():
            self.run(step).wait()

    def _take_in(self, step: Step) -> ForwardShape:
        for store in self._kv_stores if step.swaps else ():
            store.swap(step.swaps)
        self._rows.apply(step)
        if self._feedback:
            self._feedback.collect(step)
        if self._outputs and step.new_rows:
            self._outputs.add(step.new_rows)
        if self._pooler and step.new_rows:
            self._pooler.add(step.new_rows)
        adapted = bool(self._bank and self._bank.take_in(step))
        if self._drafter and self._outputs:  # Its first pass, if it makes one, carries the tables' changes.
            self._drafter.draft(step)
            self._outputs.note_drafts(step)
        if self._features:
            self._features.take_in(step)
        layout = layout_of(step, self._rows)
        if self._marks:
            self._marks.upload(step.new_rows, layout)
        shape = self._inputs.upload(layout)
        return shape._replace(adapted=True) if adapted else shape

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

    def _every_shape(self) -> list[Job]:
        """Sampling comes first, since the chains' kernel takes the longest to compile."""
        adaptations = sorted({False, bool(self._bank)})
        jobs: list[Job] = [
            (self._sample, SampleShape(size, chained, adapted))
            for size in reversed(self._sequence_buckets.sizes)
            for chained in (True, False)
            for adapted in adaptations
            if self._outputs
        ]
        for shape in self._inputs.every_shape(self._token_buckets, self._sequence_buckets):
            jobs += [(self._forward, shape._replace(adapted=adapted)) for adapted in adaptations]
        return jobs + [job for part in (self._drafter, self._pooler) if part for job in part.every_shape()]

    def _forward(self, shape: ForwardShape) -> None:
        token_ids, tokens = self._inputs.advance(shape.tokens)
        work, runs, store = self._inputs.work(shape), self._inputs.runs(shape), self.kv_store
        hidden, layers = self._hidden[: shape.tokens], self._drafter.taps if self._drafter else ()
        tapped = hidden.new_empty(shape.tokens, len(layers), hidden.shape[1])
        taps = tuple((layer, tapped[:, index]) for index, layer in enumerate(layers))
        batch = Batch(token_ids, tokens, work, store.caches, self._angles, store.states, runs, taps)
        if self._marks:
            batch = self._marks.applied_to(batch)
        with self._bank.applied(tokens.rows, tokens.positions) if self._bank and shape.adapted else nullcontext():
            self._model.forward(batch, hidden)
        if self._drafter and taps:
            self._drafter.keep(tapped.flatten(1), tokens)

    def _sample(self, shape: SampleShape) -> None:
        assert self._outputs
        rows, tokens, ahead = self._inputs.samples(shape.lines)
        self._outputs.sample(self._hidden[tokens], rows, shape.chained, ahead if self._drafter else None, shape.adapted)

    def _logits(self, stream: Tensor, rows: Tensor | None) -> Tensor:
        return self._bank.logits(self._model, stream, rows) if self._bank else self._model.logits(stream)

    def _trial_steps(self) -> Iterator[Step]:
        """Short requests on the padding page that take the optional paths around the graphs."""
        count = min(2, len(self._hidden))
        sampling = Sampling(repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1)
        tokens, swaps = array("i", [0] * count).tobytes(), [(0, 0, 0)] if self._sizes.host_pages else []
        news = [NewRow(0, tokens, count, 0, sampling)] if self._setup.config.generates else []
        news += [NewRow(0, tokens, count, 0, Sampling(), pool=Pool(0))] if self._setup.recipe else []
        for new in news:
            yield Step([new], [(0, 0, 0, 0)], rows=[0], counts=[count], samples=[not new.pool], swaps=swaps)
