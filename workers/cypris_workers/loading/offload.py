"""Brings weights that stay in host memory to the card, each shortly before its turn."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from cypris_proto.config import EngineConfig
from cypris_workers.layers.parameters import Matrix
from cypris_workers.remarks import remarks

STAGING_SLOTS = 2  # One is read while the other is filled.


def bytes_to_offload(engine: EngineConfig, device: torch.device) -> float:
    if device.type == "cuda":
        return engine.cpu_offload_gb * 2**30
    if engine.cpu_offload_gb:
        remarks.warning("Ignoring --cpu-offload-gb: on a CPU, all weights are in host memory.")
    return 0


def spread_over(sizes: Mapping[Matrix, int], wanted: float) -> list[Matrix]:
    """At least `wanted` bytes, or all. They are evenly spaced, so that resident layers run while each one arrives."""
    share, seen, taken, chosen = wanted / max(1, sum(sizes.values())), 0, 0, []
    for matrix, size in sizes.items():
        seen += size
        if taken < share * seen:
            taken += size
            chosen.append(matrix)
    return chosen


class Prefetcher:
    """Turns come in order, from 0, in each step. Copies run on a stream of their own."""

    def __init__(self, homes: Sequence[Tensor], slots: Tensor) -> None:
        self._homes, self._slots = homes, slots
        self._bus = torch.cuda.Stream() if slots.is_cuda else None
        self._arrivals = [torch.cuda.Event() for _ in slots] if self._bus else []

    def slot_of(self, turn: int) -> Tensor:
        return self._slots[turn % STAGING_SLOTS, : len(self._homes[turn])]

    def residence(self, turn: int) -> AbstractContextManager[None]:
        return _Residence(self, turn)

    def begin(self, turn: int) -> None:
        if turn == 0:
            for early in range(STAGING_SLOTS):
                self.fetch(early)
        if self._bus:
            self._arrivals[turn % STAGING_SLOTS].wait()

    def fetch(self, turn: int) -> None:
        """Once all that is queued so far has run, since that may still read the slot."""
        if turn >= len(self._homes):
            return
        if not self._bus:
            self.slot_of(turn).copy_(self._homes[turn])
            return
        self._bus.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._bus):
            self.slot_of(turn).copy_(self._homes[turn], non_blocking=True)
            self._arrivals[turn % STAGING_SLOTS].record()


@dataclass(frozen=True)
class _Residence:
    prefetcher: Prefetcher
    turn: int

    def __enter__(self) -> None:
        self.prefetcher.begin(self.turn)

    def __exit__(self, *_: object) -> None:
        self.prefetcher.fetch(self.turn + STAGING_SLOTS)
