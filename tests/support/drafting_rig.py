"""The scheduler with speculation, driving a fake worker that drafts, on a clock that its steps advance."""

import random

from msgspec.structs import replace

from cypris_engine.drafting.drafting import Drafting
from cypris_engine.scheduling.scheduler import Scheduler
from cypris_proto.config import SpeculationConfig
from cypris_proto.description import LayerGroup, widest_group
from tests.support.fake_worker import VOCAB, FakeWorker, chain, next_token
from tests.support.scheduler_rig import Rig


class DraftingWorker(FakeWorker):
    """`chance(tokens)` is that of a right draft after them. Without windows, it checks the drafter's cache too."""

    def __init__(self, sizes, windows, drafter, chance):
        super().__init__(sizes, windows)
        self._drafter, self._chance, self._dice, self._read = drafter, chance, random.Random(1), {}
        self._group = widest_group(list(map(LayerGroup, windows)))

    def run(self, step):
        for group, row, index, page in step.new_pages if not step.new_rows else ():
            self.rows[row].pages[group, index] = page
        assert sum(count for _, _, count in step.catch_up) <= self._sizes.step_tokens
        assert not step.drafts or (sum(step.counts) <= self._sizes.lines and not step.new_rows)
        known = {row: len(self.rows[row].tokens) for row in step.rows} if step.drafts else {}
        for row, behind, count in step.catch_up:
            self._catch_up(self.rows[row], behind, count)
        for row, drafts in zip(step.rows, step.drafts, strict=False):
            self._draft(self.rows[row], drafts)
        result = super().run(step)
        for entry, (row, count) in enumerate(zip(step.rows, step.counts, strict=True)):
            assert 0 <= step.least_lengths[entry] <= self.rows[row].computed - count
            if known:
                result.tokens[entry] = self._verify(self.rows[row], known[row])
        return result

    def _catch_up(self, row, behind, count):
        start = len(row.tokens) - behind
        assert 0 < count <= behind and (start >= 0 or self._drafter.first_token)
        self._note(row, range(max(start, self._drafter.first_token), start + count))

    def _draft(self, row, drafts):
        for ahead in range(drafts):
            if self._drafter.has_cache and ahead:
                self._note(row, [len(row.tokens) - 1], guessed=bool(self._drafter.first_token))
            elif self._drafter.has_cache and not self._windows[self._group]:
                digests = chain(row.tokens)
                cached = range(len(row.tokens) - self._drafter.first_token)
                assert all(self._read.get(self._slot(row, at)) == digests[at] for at in cached)
            is_wrong = self._dice.random() >= self._chance(row.tokens)
            row.tokens.append((next_token(row.tokens) + is_wrong) % VOCAB)

    def _note(self, row, indices, guessed=False):
        digests = chain(row.tokens)
        for position in (index - self._drafter.first_token for index in indices):
            self._read[self._slot(row, position)] = None if guessed else digests[position]

    def _slot(self, row, position):
        index, offset = divmod(position, self._sizes.page_size)
        return row.pages[self._group, index], offset

    def _verify(self, row, known):
        guessed, row.tokens = row.tokens[known:], row.tokens[:known]
        for token in guessed:
            row.tokens.append(next_token(row.tokens))
            if row.tokens[-1] != token:
                break
        row.computed = len(row.tokens) - 1
        return row.tokens[known:]


class DraftingRig(Rig):
    """`seconds(step)` is how long each takes."""

    def __init__(self, sizes, drafter, chance, seconds=lambda step: 1, windows=(None,), depth=2, **options):
        options = SpeculationConfig(speculative_model="any", **options)
        super().__init__(sizes := replace(sizes, drafts=options.drafts), windows, depth)
        self.now, self._seconds = 0.0, seconds
        self.drafting = Drafting(options, drafter, sizes, clock=lambda: self.now)
        self.scheduler = Scheduler(sizes, self.cache, drafting=self.drafting)
        self.worker = DraftingWorker(sizes, windows, drafter, chance)

    def receive(self):
        self.now += self._seconds(self.steps[-len(self.under_way)])
        super().receive()
