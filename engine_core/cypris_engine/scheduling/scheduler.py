"""Decides how many tokens each request computes in each step, under one token budget.

`schedule` plans a step, the workers run it, and `update` takes in its result. A step is planned while those before it
still run, from counts alone. A stop is therefore seen late, and the surplus tokens are dropped.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice

from cypris_engine.adapters.slots import AdapterSlots
from cypris_engine.cache.image_features import ImageFeatures
from cypris_engine.cache.kv_cache import KVCache
from cypris_engine.drafting.drafting import Drafting
from cypris_engine.request import Request
from cypris_engine.scheduling.batch import Batch
from cypris_engine.scheduling.drafts import Drafts
from cypris_engine.scheduling.pipeline import OneStage, Pipeline
from cypris_engine.scheduling.results import take_result
from cypris_proto.config import AdapterConfig
from cypris_proto.description import Sizes
from cypris_proto.engine_messages import Output
from cypris_proto.images import ImageInterface
from cypris_proto.worker_messages import Step, StepResult

OVERTAKING_DEPTH = 16  # How far down the queue a step looks for short prompts.
MOST_OVERTAKERS = 16  # Of a request that waits for pages, which each of them takes from it.


class Scheduler:
    def __init__(
        self,
        sizes: Sizes,
        cache: KVCache,
        slots: AdapterSlots | None = None,
        drafting: Drafting | None = None,
        images: ImageInterface | None = None,
    ) -> None:
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # Both are ordered sets, oldest first.
        self.running: dict[Request, None] = {}  # Each holds a row.
        self.cache = cache
        self.image_features = ImageFeatures(images, sizes.step_tokens)
        self.tokens_under_way = 0
        self.preemptions = 0
        self._step_tokens = sizes.step_tokens
        self._free_rows = list(reversed(range(sizes.rows)))
        self._under_way: deque[Batch] = deque()
        self._slots = slots or AdapterSlots(AdapterConfig())
        self._drafts = Drafts(drafting, cache) if drafting else None
        self._pipeline = Pipeline(sizes.stages) if sizes.stages > 1 else OneStage()

    @property
    def steps_under_way(self) -> int:
        """Those that have no result yet. Those that run at once, in a pipeline, count as one."""
        return len(self._under_way) - self._pipeline.running_alongside()

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request, *, reusable: bool = True) -> None:
        """End a request at any stage. What steps under way produce for it is dropped."""
        request.finished = True
        if request.row is None:
            del self.waiting[request]
        else:
            self._vacate(request)
        if not reusable:
            self.cache.forget(request)
            self.image_features.forget(request)

    def schedule(self, only: Request | None = None) -> Step | None:
        """Plan the next step, for all requests or only one. Single tokens go first, so no stream waits for a prompt."""
        batch = Batch(self._step_tokens, only)
        self._fill(batch)
        if self._drafts and batch.requests:
            self._drafts.add_to(batch)
        self.cache.end_step(batch.step)
        self.image_features.end_step()
        if not batch.requests:
            return None
        self._pipeline.enter(batch)
        self._under_way.append(batch)
        self.tokens_under_way += self._step_tokens - batch.budget
        return batch.step

    def update(self, result: StepResult) -> list[tuple[Request, Output]]:
        """Take in the result of the oldest step under way."""
        batch = self._under_way.popleft()
        self.tokens_under_way -= self._step_tokens - batch.budget
        self._pipeline.leave()
        if self._drafts:
            self._drafts.settle(batch, result)
        outputs, samples = [], batch.step.samples
        for entry, request in enumerate(batch.requests):
            request.in_flight -= samples[entry]
            if request.finished:
                continue
            output = take_result(request, result, entry)
            if output.finish:
                self.remove(request, reusable=output.finish != "error")
            if output.tokens or output.finish or output.prompt_scores:
                outputs.append((request, output))
        return outputs

    def preempt(self, request: Request) -> None:
        """Send it back to the head of the queue. It is admitted again like a new one, with its output so far."""
        self._vacate(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def _fill(self, batch: Batch) -> None:
        decoding, begun = [], []
        for request in batch.eligible(self.running):
            wanted = request.wanted
            if wanted == 1:
                decoding.append(request)
            elif wanted:
                begun.append(request)
        for request in self._pipeline.turns(decoding, batch):
            self._grant_token(batch, request)
        self._grant_prompts(batch, begun)
        if not batch.requests:
            for request in self._pipeline.turns(decoding, batch, wait=True):
                self._grant_token(batch, request)

    def _grant_prompts(self, batch: Batch, begun: list[Request]) -> None:
        """First come, first served, except that short prompts may overtake."""
        takes_all = sum(request.wanted for request in begun) >= batch.budget
        if takes_all and not any(request.is_stalled for request in begun):
            self._admit_short_prompts(batch, OVERTAKING_DEPTH)
        for request in begun:
            self._grant_chunk(batch, request)
        while first := next(self._admissible(batch), None):
            if not self._admit(batch, first):
                if not first.in_flight:  # It lacks pages, which a short prompt may not.
                    first.overtaken += self._admit_short_prompts(batch, MOST_OVERTAKERS - first.overtaken)
                return

    def _grant_token(self, batch: Batch, request: Request) -> None:
        if request.row is None or not batch.budget:  # It was preempted earlier in this step, or must sit it out.
            return
        if request.scheduled < request.prompt_len:  # A prompt's last token may be an image's, or give a vector.
            self._grant_chunk(batch, request)
        elif request.scheduled < request.pages.good_until or self._find_pages(batch, request, request.scheduled + 1):
            batch.add_tokens(request, 1)

    def _grant_chunk(self, batch: Batch, request: Request) -> None:
        if request.row is None or not batch.budget:
            return
        start, wanted = request.scheduled, request.wanted
        end = self._chunk_end(request, start, min(wanted, batch.budget))
        request.is_stalled = end == start
        if request.is_stalled:
            batch.congested = True
        elif self._find_pages(batch, request, end):
            self.image_features.claim(request, start, end, batch.step)
            batch.add_tokens(request, end - start, samples=end - start == wanted and not request.pool)

    def _chunk_end(self, request: Request, start: int, most_tokens: int) -> int:
        return request.cut_at_or_before(self.image_features.reach(request, start, start + most_tokens))

    def _find_pages(self, batch: Batch, request: Request, end: int) -> bool:
        """If they run out, younger requests outside the batch are preempted. The oldest can thus always finish."""
        held = len(request.pages.tables[0])
        while not self.cache.extend(request, end):
            batch.congested = True
            youngest = next(other for other in reversed(self.running) if other not in batch.requests)
            if youngest is request:
                return False
            self.preempt(youngest)
        if len(request.pages.tables[0]) > held:
            batch.add_pages(request, held)
        return True

    def _admissible(self, batch: Batch) -> Iterator[Request]:
        """The waiting requests that could have a row. It holds until the next admission."""
        if not (self.waiting and batch.budget and self._free_rows) or batch.congested:
            return iter(())
        return self._slots.admissible(batch.eligible(self.waiting))

    def _admit_short_prompts(self, batch: Batch, most: int) -> int:
        """Prompts that end within half of the budget overtake long ones, which keep the other half."""
        kept, admitted = batch.budget - batch.budget // 2, 0
        for request in list(islice(self._admissible(batch), OVERTAKING_DEPTH)):
            is_admissible = not admitted or request in islice(self._admissible(batch), OVERTAKING_DEPTH)
            if admitted < most and is_admissible:
                admitted += self._admit(batch, request, most_tokens=batch.budget - kept)
        return admitted

    def _admit(self, batch: Batch, request: Request, most_tokens: int | None = None) -> bool:
        if request.in_flight:  # A preempted request comes back only when its last sampled token is known.
            return False
        matched = self.cache.match(request)
        if most_tokens is not None and len(request.tokens) - matched > most_tokens:
            return False
        if self._chunk_end(request, matched, batch.budget) == matched or not self.cache.admit(request, matched):
            return False
        del self.waiting[request]
        self.running[request] = None
        request.take_row(self._free_rows.pop(), matched)
        self._slots.take(request, batch.step)
        batch.add_row(request)
        self._grant_chunk(batch, request)
        return True

    def _vacate(self, request: Request) -> None:
        del self.running[request]
        self.cache.release(request)
        self._slots.give_back(request)
        self._free_rows.append(request.leave_row())
