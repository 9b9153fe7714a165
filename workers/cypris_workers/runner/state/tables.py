"""The per-row tables on the device. They lie in one block of memory, so that one kernel changes them all.

Each separate torch call costs a new request about 0.1 ms before its first step can start.
"""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Places = NDArray[np.int64]  # Indices of words in the block.
Words = NDArray[np.int32]

ALIGNMENT = 4  # Words. Triton would compile another variant for a pointer that is not 16-byte aligned.
NOWHERE = 0  # The place that padding writes to.


class Table:
    """Writes are queued, and reach the device with the next step. Two in one step must not overlap."""

    def __init__(self, shape: tuple[int, ...], dtype: type[np.generic] = np.int32, line: ArrayLike = 0) -> None:
        """Every line starts as `line`."""
        self.shape, self.line = shape, np.array(line, dtype)
        self.words = math.prod(shape) * self.line.itemsize // 4
        self._line_words = self.words // shape[0]

    def attach(self, block: Tensor, start: int, queue: list[tuple[Places, Words]]) -> None:
        line = torch.from_numpy(self.line)
        self.device = block[start : start + self.words].view(line.dtype).view(self.shape).copy_(line)
        self._start, self._queue = start, queue

    def write(self, row: int, values: ArrayLike) -> None:
        """Replace the start of a row's line."""
        words, start = np.array(values, self.line.dtype, ndmin=1).view(np.int32), self._start + row * self._line_words
        self._queue.append((np.arange(start, start + len(words)), words))

    def scatter(self, flat_indices: ArrayLike, values: ArrayLike) -> None:
        """For tables of int32."""
        self._queue.append((np.add(flat_indices, self._start, dtype=np.int64), np.array(values, np.int32)))


class Block:
    def __init__(self, tables: list[Table], device: torch.device) -> None:
        starts = np.cumsum([ALIGNMENT, *(-(-table.words // ALIGNMENT) * ALIGNMENT for table in tables)]).tolist()
        self.device = device
        self._words = torch.empty(starts.pop(), dtype=torch.int32, device=device)
        self._queue: list[tuple[Places, Words]] = []
        for table, start in zip(tables, starts, strict=True):
            table.attach(self._words, start, self._queue)

    def take_changes(self) -> tuple[Places, Words] | None:
        if not self._queue:
            return None
        places, words = map(np.concatenate, zip(*self._queue, strict=True))
        self._queue.clear()
        return places, words

    def apply(self, places: Tensor, words: Tensor) -> None:
        self._words.index_copy_(0, places, words)
