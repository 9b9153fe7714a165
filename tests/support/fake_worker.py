"""A worker without a model. In place of KV, a slot holds a digest of all tokens up to its position.

So it can tell whether each page that a token reads holds what it should, and its tokens depend on the whole context.
Recurrent state fills all slots of its pages with the digest of the last position. An adapter salts the digests.
A feature takes the place of its token, and a whole span's first digest covers all of the span.
"""

import random
import zlib
from array import array
from dataclasses import dataclass, field

from cypris_proto.sampling import TokenScore
from cypris_proto.worker_messages import NewRow, PromptScores, StepResult

VOCAB = 11


def chain(tokens, salt=0):
    digests = [salt]
    for token in tokens:
        digests.append(hash((digests[-1], token)))
    return digests[1:]


def next_token(tokens, salt=0):
    return chain(tokens, salt)[-1] % VOCAB


def inputs_of(tokens, prompt):
    """`prompt` is a request or a new row."""
    inputs = list(tokens)
    for use in prompt.images:
        for index, position in enumerate(position for run in use.runs for position in range(*run)):
            inputs[position] = zlib.crc32(use.digest), index, use.columns
    for start, end in prompt.whole_spans:
        inputs[start] = tuple(inputs[start:end])
    return inputs


def vector_of(inputs, pool, salt=0):
    return array("f", [sum(chain(inputs, salt)[pool.first :]) % 1000]).tobytes()


def salt_of(adapter):
    return zlib.crc32(adapter.description.digest.encode()) if adapter else 0


@dataclass
class Row:
    new: NewRow
    tokens: list
    computed: int
    pages: dict = field(default_factory=dict)  # By layer group and index.
    salt: int = 0


class FakeWorker:
    def __init__(self, sizes, windows, images=None):
        self._sizes, self._windows = sizes, windows
        self._features, self._feature_room = {}, images.feature_room(sizes.step_tokens) if images else 0
        self._slots, self._host = {}, {}
        self._rng = random.Random(0)
        self.rows = {}
        self.adapters, self.installed = {}, {}  # Those in host memory, by id; and their ids, by kind and slot.

    def run(self, step):
        assert 0 < sum(step.counts) <= self._sizes.step_tokens and min(step.counts) > 0
        assert len(set(step.rows)) == len(step.rows) and max(step.rows) < self._sizes.rows
        assert len({new.row for new in step.new_rows}) == len(step.new_rows)  # A step's changes apply in no order.
        assert len({entry[:3] for entry in step.new_pages}) == len(step.new_pages)
        self._install(step.installs)
        self._encode(step)
        for new in step.new_rows:
            assert not new.pool or new.computed <= new.pool.first
            salt = salt_of(new.adapter and self.adapters[new.adapter])
            self.rows[new.row] = Row(new, inputs_of(array("i", new.tokens), new), new.computed, salt=salt)
        for group, row, index, page in step.new_pages:
            assert 0 <= page <= self._sizes.pages
            self.rows[row].pages[group, index] = page
        self._swap(step.swaps)

        work = [(self.rows[row], count) for row, count in zip(step.rows, step.counts, strict=True)]
        for row, count in work:  # As in a layer, all writes come before any read.
            assert row.computed + count <= min(len(row.tokens), self._sizes.max_model_len)
            assert not row.new.adapter or row.new.adapter in self.adapters.keys() & self.installed.values()
            self._slots.update(self._seen(row, count, [1] * len(self._windows)))
        for row, count in work:
            self._advance_state(row, count)
        result = StepResult([], {}, {})
        for index, ((row, count), samples) in enumerate(zip(work, step.samples, strict=True)):
            assert all(self._slots.get(slot) == contents for slot, contents in self._seen(row, count, self._windows))
            start, row.computed = row.computed, row.computed + count
            assert samples == (row.computed == len(row.tokens) and not row.new.pool)
            assert not any(first < edge < last for first, last in row.new.whole_spans for edge in (start, row.computed))
            for use in (use for use in row.new.images if use.start < row.computed and start < use.end):
                assert self._features[use.digest] == use.features
            if row.new.pool and row.computed == len(row.tokens):
                result.vectors[index] = vector_of(row.tokens, row.new.pool, row.salt)
            if samples:
                row.tokens.append(next_token(row.tokens, row.salt))
            result.tokens.append(row.tokens[-1:] if samples else [])
            scored = range(start + 1, min(row.computed + 1, row.new.prompt_len))
            if row.new.sampling.prompt_logprobs is not None and scored:
                result.prompt_scores[index] = PromptScores(scored[0], [TokenScore(at, [], []) for at in scored])
        return result

    def _encode(self, step):
        for digest in step.dropped_images:
            del self._features[digest]
        for image in step.new_images:
            assert image.digest not in self._features
            self._features[image.digest] = image.features
        assert sum(self._features.values()) <= self._feature_room
        assert len(step.new_images) == 1 or sum(image.features for image in step.new_images) <= self._sizes.step_tokens

    def _install(self, installs):
        places = {(self.adapters[adapter].source.kind, slot): adapter for adapter, slot in installs}
        self.installed |= places
        assert len(places) == len(installs) and len(set(self.installed.values())) == len(self.installed)

    def _advance_state(self, row, count):
        """A stale or shared page shows as another's contents, here or where that other reads it."""
        digests = chain(row.tokens[: row.computed + count], row.salt)
        for index in range(self._sizes.state_pages):
            page = row.pages[len(self._windows), index]
            assert page
            for offset in range(self._sizes.page_size):
                if row.computed:
                    assert self._slots.get((page, offset)) == (id(row), index, digests[row.computed - 1])
                self._slots[page, offset] = id(row), index, digests[-1]

    def _swap(self, swaps):
        written = [slot for _, slot, _ in swaps if slot]
        assert len({page for page, _, _ in swaps}) == len(swaps) and len(set(written)) == len(written)
        assert not set(written) & {slot for _, _, slot in swaps}
        for page, write, read in self._rng.sample(swaps, len(swaps)):
            assert 1 <= page <= self._sizes.pages and 0 < max(write, read) <= self._sizes.host_pages
            places = [(page, offset) for offset in range(self._sizes.page_size)]
            if write:
                self._host[write] = [self._slots[place] for place in places]
            if read:
                self._slots.update(zip(places, self._host[read], strict=True))

    def _seen(self, row, count, windows):
        """The slots that the row's next `count` tokens attend to, and what each should hold."""
        digests = chain(row.tokens[: row.computed + count], row.salt)
        for group, window in enumerate(windows):
            for position in range(max(0, row.computed + 1 - window) if window else 0, len(digests)):
                index, offset = divmod(position, self._sizes.page_size)
                assert row.pages[group, index]
                yield (row.pages[group, index], offset), (group, digests[position])
