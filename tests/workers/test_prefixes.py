import numpy as np

from cypris_workers.runner.inputs.shared_prefixes import shared_prefixes


def test_rows_are_grouped_by_the_pages_that_they_hold_now():
    table = np.array(
        [
            [1, 2, 3, 4, 10, 0],
            [20, 21, 22, 23, 24, 25],
            [1, 2, 3, 4, 11, 0],
            [20, 21, 22, 23, 24, 25],
            [30, 2, 3, 4, 12, 0],  # Its first page is a duplicate that was computed separately.
            [40, 2, 3, 4, 10, 0],  # A short row: all but the first entry is left over from another request.
            [50, 51, 52, 53, 54, 55],
        ]
    )
    lengths = np.array([600, 641, 513, 640, 600, 100, 700])
    prefixes = shared_prefixes(table, 128, np.arange(7), lengths, alignment=64)
    assert [(prefix.members.tolist(), prefix.length) for prefix in prefixes] == [([0, 2, 4], 512), ([1, 3], 512)]
