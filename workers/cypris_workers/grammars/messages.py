"""Between the sampling rank and its matchers' process. One link compiles, and another fills masks meanwhile."""

import mmap

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cypris_proto.description import TextInterface
from cypris_proto.launch import Launch
from cypris_proto.sampling import Grammar

Bits = NDArray[np.int32]  # [lines, words]: a bit for each token, lowest first.


class MatchersLaunch(Launch, frozen=True):
    text: TextInterface
    compiling_fd: int
    filling_fd: int
    masks_fd: int


class Compile(Struct):
    """The answer is the grammar's fault, or None."""

    grammar: Grammar | None
    forgotten: list[str]


class Line(Struct, array_like=True, gc=False):
    """A list of these asks for masks in the shared memory. The answer is a dict of faults, by mask."""

    row: int
    tokens: list[int]  # Its output since it last asked.
    grammar: Grammar | None = None  # The row starts anew.
    drafts: list[int] = []  # A further mask follows each, up to the first that is forbidden. The rest are undefined.


def count_masks(lines: list[Line]) -> int:
    return sum(1 + len(line.drafts) for line in lines)


def mask_words(vocab_size: int) -> int:
    """They include llguidance's own end token."""
    return vocab_size // 32 + 1


def map_masks(fd: int, vocab_size: int) -> Bits:
    return np.frombuffer(mmap.mmap(fd, 0), np.int32).reshape(-1, mask_words(vocab_size))
