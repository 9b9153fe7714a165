import random

import psutil
import pytest

from cypris_engine.cluster.layout import lay_out
from cypris_engine.cluster.network import interface_of


@pytest.mark.parametrize(
    ("free", "ranks", "width", "counts"),
    [
        ({"a": 2, "b": 4, "c": 8}, 4, 2, [("b", 4)]),
        ({"a": 3, "b": 3}, 4, 2, [("a", 2), ("b", 2)]),
        ({"a": 0, "b": 5, "c": 8}, 12, 4, [("c", 8), ("b", 4)]),
        ({"a": 2, "b": 4, "c": 2}, 8, 4, [("b", 4), ("a", 2), ("c", 2)]),
    ],
)
def test_stages_stay_on_one_node_where_they_can(free, ranks, width, counts):
    assert list(lay_out(free, ranks, width).items()) == counts


def test_ranks_are_placed_exactly_when_there_is_room():
    rng = random.Random(0)
    for _ in range(500):
        free, width = {node: rng.randint(0, 8) for node in "abcd"[: rng.randint(1, 4)]}, rng.randint(1, 5)
        counts = lay_out(free, ranks := width * rng.randint(1, 4), width)
        if sum(free.values()) < ranks:
            assert counts is None
        else:
            assert sum(counts.values()) == ranks
            assert all(0 < count <= free[node] for node, count in counts.items())


def test_an_address_leads_to_the_interface_that_psutil_lists_it_under():
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if address.family != psutil.AF_LINK and "%" not in address.address:
                assert interface_of(address.address) == name
    assert interface_of("127.0.0.9") == "lo"
