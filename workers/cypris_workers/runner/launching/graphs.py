"""CUDA graphs of functions that read and write only long-lived buffers."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from cypris_kernels.garbage import no_collections

Shape = TypeVar("Shape", bound=Hashable)
Job = tuple[Callable[[Any], None], Hashable]  # A function, and a shape to call it with.


def reserve_scratch(size: int) -> None:
    """Stock the allocator with one block, which it then splits and joins as tensors come and go.

    So scratch takes what was planned from the start, and no other program on the card can take it later.
    """
    torch.empty(size, dtype=torch.uint8, device="cuda")


class Graphs:
    """All graphs share one memory pool, since no two run at once and none leaves a result in it."""

    def __init__(self) -> None:
        self._captured: dict[tuple[Hashable, Hashable], torch.cuda.CUDAGraph] = {}

    @functools.cached_property
    def _pool_and_stream(self) -> tuple["torch.cuda._POOL_HANDLE", torch.cuda.Stream]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def reserve(self, size: int) -> None:
        self.capture(_reserve_in_graph, size)

    def capture(self, function: Callable[[Shape], None], shape: Shape) -> None:
        """The function must have run at this shape already."""
        pool, stream = self._pool_and_stream
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would also synchronize and empty the caches, for each of dozens of graphs.
        with no_collections(), torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog goes on polling events.
            function(shape)
            graph.capture_end()
        graph.replay()  # The first replay uploads the graph, which no request should wait for.
        self._captured[function, shape] = graph

    def run(self, function: Callable[[Shape], None], shape: Shape) -> None:
        if graph := self._captured.get((function, shape)):
            graph.replay()
        else:
            function(shape)


def _reserve_in_graph(size: int) -> None:
    reserve_scratch(size)
    torch.zeros(1, device="cuda")  # torch warns of a graph without a kernel.
