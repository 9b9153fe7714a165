"""CUDA graphs of functions that read and write only long-lived buffers."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

Shape = TypeVar("Shape", bound=Hashable)


class Graphs:
    """All graphs share one memory pool, since no two run at once and none leaves a result in it."""

    def __init__(self) -> None:
        self._captured: dict[tuple[Hashable, Hashable], torch.cuda.CUDAGraph] = {}

    @functools.cached_property
    def _pool_and_stream(self) -> tuple["torch.cuda._POOL_HANDLE", torch.cuda.Stream]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, function: Callable[[Shape], None], shape: Shape) -> None:
        """The function must have run at this shape already. Capture the largest first: the rest reuse its memory."""
        pool, stream = self._pool_and_stream
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would also synchronize and empty the caches, for each of dozens of graphs.
        with torch.cuda.stream(stream):
            graph.capture_begin(pool)
            function(shape)
            graph.capture_end()
        graph.replay()  # The first replay uploads the graph, which no request should wait for.
        self._captured[function, shape] = graph

    def run(self, function: Callable[[Shape], None], shape: Shape) -> None:
        if graph := self._captured.get((function, shape)):
            graph.replay()
        else:
            function(shape)
