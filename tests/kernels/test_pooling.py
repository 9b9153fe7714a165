import pytest
import torch

from cypris_kernels.pooling import pool_runs_reference, pool_runs_triton
from tests.support.compare import assert_lines_close


@pytest.mark.parametrize("kernel", [pool_runs_reference, pool_runs_triton])
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("width", [24, 200])
def test_runs_are_reduced_apart(kernel, largest, width, half, any_card):
    states, totals = (torch.randn(210, width) - 3).to(half), torch.randn(6, width) - 1
    states[200:], totals[4] = torch.nan, torch.nan
    # The row, first token, tokens, and whether it continues.
    places = torch.tensor([[4, 0, 1, 0], [0, 1, 150, 0], [2, 151, 49, 1], [1, 200, 2, 0], [0, 0, 0, 0], [3, 5, 0, 1]])
    weights = torch.rand(len(places), 2)
    expected = totals.double()
    for (row, first, count, continues), (weight, slope) in zip(places[:3].tolist(), weights.tolist(), strict=False):
        lines = [
            line * (1 if largest else weight + slope * n) for n, line in enumerate(states[first:][:count].double())
        ]
        lines = torch.stack(lines + [expected[row]] * continues)
        expected[row] = lines.amax(0) if largest else lines.sum(0)
    kernel(totals, states, torch.cat([places.int(), weights.view(torch.int32)], dim=1), largest)
    assert_lines_close(totals[[0, 2, 3, 4, 5]], expected[[0, 2, 3, 4, 5]])
    assert totals[1].isnan().all()
