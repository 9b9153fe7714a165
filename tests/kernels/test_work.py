"""Work lists have fixed capacities on the device, so no step may plan more than they hold."""

import numpy as np
import pytest

from cypris_kernels import card
from cypris_kernels.attention.tiles import Heads
from cypris_kernels.attention.work import Prefix, WorkPlanner

H100 = card.Card("sm_90", 132, 227 * 1024)
HEADS = [Heads(32, 8, 128, 2, 2), Heads(9, 3, 64, 2, 1), Heads(64, 1, 128, 2, 2), Heads(128, 128, 256, 4, 4)]


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("pretended", [card.RTX_3090, H100])
def test_single_tokens_fit_their_lists_and_cover_each_slot_once(heads, pretended, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: pretended)
    planner, rng = WorkPlanner(heads), np.random.default_rng(0)
    for _ in range(300):
        count = int(rng.choice([1, 2, 3, 17, 64, 256]))
        lengths = rng.integers(1, rng.choice([300, 3000, 100000]), count, dtype=np.int32)
        prefixes = []
        for members in np.array_split(rng.permutation(count), rng.integers(1, count + 1)):
            if len(members) > 1 and rng.random() < 0.7:
                prefixes.append(Prefix(members, 256 * int(rng.integers(1, 100))))
                lengths[members] += prefixes[-1].length
        tokens = np.arange(count, dtype=np.int32)
        decode, shared, members = planner.plan_singles(tokens, tokens, lengths, prefixes)

        written = [first + slots - splits + split for _, _, split, splits, _, first, slots in decode]
        covered = np.zeros(count, int)
        for _, first, size, start, end, split in [] if shared is None else shared:
            written += list(members[first : first + size, 1] + split)
            covered[members[first : first + size, 0]] += end - start
        assert sorted(written) == list(range(len(written)))
        assert (covered[decode[:, 0]] == decode[:, 4]).all()
        assert set(decode[:, 0]) == set(tokens)
        assert len(written) <= planner.most_slots(count)
        assert len(decode) < planner.most_decode_items(count)
        assert shared is None or len(shared) < planner.most_shared_items(count)


@pytest.mark.parametrize("heads", HEADS)
def test_runs_fit_their_list_and_cover_each_token_once(heads):
    planner, rng = WorkPlanner(heads), np.random.default_rng(0)
    for _ in range(100):
        counts = rng.integers(2, rng.choice([4, 40, 400]), rng.integers(1, 50), dtype=np.int32)
        items = planner.plan_runs(counts.cumsum() - counts, np.arange(len(counts)), counts, counts + 7)
        covered = sorted((first + offset, row) for first, row, size in items for offset in range(size))
        assert covered == list(enumerate(np.arange(len(counts)).repeat(counts)))
        assert len(items) < planner.most_prefill_items(counts.sum(), len(counts))


def test_a_few_single_tokens_alone_in_their_step_are_split_less(monkeypatch):
    monkeypatch.setattr(card, "current", lambda: H100)
    planner, tokens = WorkPlanner(HEADS[0]), np.arange(32, dtype=np.int32)
    alone, mixed = (planner.plan_singles(tokens, tokens, 300 + 55 * tokens, [], beside_runs=runs) for runs in (0, 1))
    assert len(alone.decode) == 32 and len(mixed.decode) > 48


@pytest.mark.parametrize(("length", "splits"), [(1, 1), (320, 1), (350, 3), (1100, 9), (16000, 16)])
def test_a_lone_context_is_split_once_that_pays_for_the_merge(length, splits, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: H100)
    token = np.zeros(1, np.int32)
    assert len(WorkPlanner(HEADS[0]).plan_singles(token, token, token + length, []).decode) == splits
