import pytest
import torch

from cypris_kernels.paged import Tokens
from cypris_kernels.paged_lines import move_lines_reference, move_lines_triton


@pytest.mark.parametrize("move", [move_lines_reference, move_lines_triton])
def test_lines_go_to_their_positions_pages_and_come_back(move):
    store, lines = torch.zeros(4, 5, 8, 300, dtype=torch.float16), torch.randn(3, 1100, dtype=torch.float16)
    table, rows, positions = (
        torch.tensor(each, dtype=torch.int32) for each in ([[3, 1], [4, 2]], [0, 0, 1], [7, 8, 9])
    )
    move(lines, store, table, Tokens(rows, positions), True)
    assert torch.equal(store[:, [3, 1, 2], [7, 0, 1]].transpose(0, 1).flatten(1)[:, :1100], lines)
    assert store.count_nonzero() == lines.count_nonzero()
    move(back := torch.empty_like(lines), store, table, Tokens(rows.flip(0), positions.flip(0)), False)
    assert torch.equal(back, lines.flip(0))
