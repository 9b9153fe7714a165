"""Digests of a prompt's prefixes, by which frontends guess which replica has them in its cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from cypris_proto.engine_messages import TokenRequest

BLOCK = 16  # Tokens. All other lengths here are in blocks.
LONGEST = 2**13  # Prompts that agree so far count as equal.
RECENT = 256  # How far back from its end a prompt is searched block by block, for the end of the turn before.
CHANGING = 2  # The next turn may spell a prompt's last blocks otherwise, as when they open the model's thinking.
KEPT_MARKS = 2**16

# Eight to each doubling.
_LADDER = sorted({rung << shift for rung in range(1, 16) for shift in range(LONGEST.bit_length())})


class Marks(NamedTuple):
    left: list[int]  # The few that it leaves where it runs.
    sought: list[tuple[int, int]]  # All that an earlier prompt may have left, with their tokens. The longest first.


NO_MARKS = Marks([], [])


def marks_of(spec: TokenRequest, adapter_digest: str) -> Marks:
    if not (blocks := min(len(spec.tokens) // BLOCK, LONGEST)):
        return NO_MARKS
    rungs = [rung for rung in _LADDER if rung <= blocks]
    digests = _digests(spec, adapter_digest, sorted({*rungs, *range(max(1, blocks - RECENT), blocks + 1)}))
    lasting = max(1, blocks - CHANGING)
    left = {rung for rung in rungs if rung.bit_count() == 1}
    left |= {max(rung for rung in rungs if rung <= lasting), lasting, blocks}
    return Marks([digests[end] for end in left], [(mark, end * BLOCK) for end, mark in reversed(digests.items())])


def _digests(spec: TokenRequest, adapter_digest: str, ends: list[int]) -> dict[int, int]:
    tokens = array("i", spec.tokens[: ends[-1] * BLOCK])
    for use in spec.images:
        if use.start < len(tokens):
            tokens[use.start] = int.from_bytes(use.digest[:4], signed=True)
    chain = hashlib.blake2s(ascii((spec.cache_salt, adapter_digest)).encode(), digest_size=7)
    digests, start = {}, 0
    for end in ends:
        chain.update(tokens[start * BLOCK : end * BLOCK])
        digests[end], start = int.from_bytes(chain.digest()), end
    return digests


class KnownMarks:
    """Those of one replica's latest requests, from all frontends."""

    def __init__(self) -> None:
        self._marks: OrderedDict[int, None] = OrderedDict()

    def add(self, marks: Iterable[int]) -> None:
        for mark in marks:
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        while len(self._marks) > KEPT_MARKS:
            self._marks.popitem(last=False)

    def shared_tokens(self, marks: Marks) -> int:
        return next((tokens for mark, tokens in marks.sought if mark in self._marks), 0)
