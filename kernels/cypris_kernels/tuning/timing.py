"""Times kernels as they run in a step: from a graph, one after another."""

import functools
import statistics
from collections.abc import Callable

import torch

from cypris_kernels.garbage import no_collections

REPEATS = 5
COLD_BYTES = 400e6  # Operands rotate through this much memory, so that the L2 cache does not hold them.


def copies_of(nbytes: int) -> int:
    return max(2, min(32, int(COLD_BYTES // nbytes)))


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def microseconds(launches: list[Callable[[], object]]) -> float:
    """The median time of one launch."""
    launches[0]()
    graph = torch.cuda.CUDAGraph()
    with no_collections(), torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        for launch in launches:
            launch()
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / len(launches)
