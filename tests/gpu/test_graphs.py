"""Capturing works whatever else the process has left behind."""

import gc

import pytest
import torch

from cypris_kernels.tuning.timing import microseconds
from cypris_workers.runner.launching.graphs import Graphs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("capturer", ["runner", "timer"])
def test_an_old_graph_becomes_garbage_during_a_capture(capturer):
    count, old = torch.zeros(1, device="cuda"), [Graphs()]

    def add_one(shape=None):
        if torch.cuda.is_current_stream_capturing():
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            assert [[] for _ in range(20 * gc.get_threshold()[0])]  # Enough new objects to start a collection.
        count.add_(1)

    old[0].reserve(1)
    add_one()
    if capturer == "runner":
        Graphs().capture(add_one, 1)
    else:
        microseconds([add_one])
    assert not old and count.item() > 1 and gc.isenabled()
