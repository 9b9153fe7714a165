"""Lines that are ahead of their row."""

import dataclasses

import pytest
import torch

from cypris_kernels.sampling import drafts
from cypris_kernels.sampling.chain import run_chains_reference, run_chains_triton
from cypris_kernels.sampling.drafts import REJECTED
from cypris_kernels.sampling.history import IN_OUTPUT, History
from cypris_kernels.sampling.penalties import penalize_and_scale_reference, penalize_and_scale_triton
from cypris_kernels.sampling.pick import NO_TOKEN, pick_reference, pick_triton
from cypris_proto.sampling import Ban, Dry, Grammar, Sampling
from tests.support.chains import chain_inputs

VOCAB = 128256 if torch.cuda.is_available() else 8301
LAST = VOCAB - 1

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on infinities.


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("accept", [drafts.accept_reference, drafts.accept_triton])
def test_a_row_takes_its_right_drafts_and_the_pick_after_them(accept):
    runs = {  # By row: its picks, and how many of them count. Its drafts are 5, 5, 6, 0.
        3: ([5, 5, 6, 0, 7], 5),
        0: ([5, 4, 6, 0], 2),
        5: ([5], 1),
        1: ([4, 5], 1),
        2: ([5, 5, 6, NO_TOKEN, 3], 4),
        4: ([5, 5], 2),
    }
    lines = [(row, ahead, pick) for row, (picks, _) in runs.items() for ahead, pick in enumerate(picks)]
    rows, ahead, picked = map(ints, zip(*lines, strict=True))
    history = History(ints([[9, 5, 5, 6, 0, 9]] * 6), ints([1] * 6), ints([[0] * 8] * 6), ahead)
    accept(picked, rows, history, 4)
    for row, (picks, count) in runs.items():
        taken = ints(picks[:count]).clamp(min=0)
        assert picked[rows == row].tolist() == picks[:count] + [REJECTED] * (len(picks) - count)
        assert history.lengths[row] == count
        assert history.tokens[row].tolist() == [9, *taken.tolist(), *[5, 5, 6, 0, 9][count:]]
        assert history.seen[row].tolist() == (IN_OUTPUT * taken.bincount(minlength=8)).tolist()


@pytest.mark.parametrize("place", [drafts.place_reference, drafts.place_triton])
@pytest.mark.parametrize(("ahead", "expected"), [(None, [[0, 9, 9], [9, 4, 9]]), ([1, 2], [[9, 9, 0], [9, 9, 4]])])
def test_a_placed_token_changes_nothing_else(place, ahead, expected):
    history = History(ints([[9] * 3] * 2), ints([0, 1]), ints([[0] * 8] * 2), ahead and ints(ahead))
    place(ints([4, NO_TOKEN]), ints([1, 0]), history)
    assert (history.tokens.tolist(), history.lengths.tolist(), history.seen.any()) == (expected, [0, 1], False)


def plain_and_ahead(sampling):
    """The same three lines: of rows of their own, and of one row with two drafts."""
    past = [3, LAST, 4, 3, LAST, 3, LAST]
    rows, chains, history = chain_inputs([sampling] * 3, [past[:5], past[:6], past], VOCAB, 2)
    tokens = history.tokens[:1].repeat(3, 1)
    ahead = dataclasses.replace(history, tokens=tokens, seen=history.seen.clone(), ahead=ints([0, 1, 2]))
    return chains, (rows, history), (ints([2] * 3), ahead)


@pytest.mark.parametrize("run_chains", [run_chains_reference, run_chains_triton])
@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": 0.5, "dry": Dry(1, 2, 1, 0, []), "bans": [Ban([7], end=4), Ban([8], after=[3, LAST])]},
        {"no_repeat_ngram_size": 3, "xtc_probability": 0.5, "xtc_threshold": 1e-3, "skew": 0.3},
    ],
    ids=["penalties", "draws"],
)
def test_chains_take_drafts_as_output(run_chains, settings):
    chains, plain, ahead = plain_and_ahead(Sampling(**settings))
    scores = torch.randn(VOCAB).repeat(3, 1)
    run_chains_reference(expected := scores.clone(), plain[0], chains, plain[1])
    run_chains(scores, ahead[0], chains, ahead[1])
    torch.testing.assert_close(scores, expected)
    assert len(scores.unique(dim=0)) == 3


@pytest.mark.parametrize(
    ("penalize", "pick"), [(penalize_and_scale_reference, pick_reference), (penalize_and_scale_triton, pick_triton)]
)
def test_the_common_kernels_take_drafts_as_output_and_change_no_row(penalize, pick):
    _, *both = plain_and_ahead(Sampling(tfs=0.5))
    (_, ahead), line, results = both[1], torch.randn(VOCAB), []
    before = ahead.tokens.clone(), ahead.seen.clone()
    for rows, history in both:
        scores, picked = line.repeat(3, 1), ints([0] * 3)
        penalize(scores, rows, torch.tensor([[1.3, 0.5, 0.25, 0.7]] * 3), history)
        pick(picked, scores.clone(), rows, torch.tensor([5] * 3), history)
        results.append((scores, picked))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(picked.unique()) == 3
    torch.testing.assert_close((ahead.tokens, ahead.seen), before)


@pytest.mark.parametrize("run_chains", [run_chains_reference, run_chains_triton])
def test_a_grammars_mask_goes_by_line_and_repeats_begin_at_the_rows_start(run_chains):
    sampling = Sampling(grammar=Grammar("", "", []), banned_tokens=[9], no_repeat_ngram_size=1)
    chains, _, (rows, history) = plain_and_ahead(sampling)
    chains.line_masks[:, 0], chains.starts[:] = ints([1, 2, 4]), 4
    run_chains(scores := torch.zeros(3, VOCAB), rows, chains, history)
    assert [line.nonzero()[:, 0].tolist() for line in scores] == [[0, 9, LAST], [1, 3, 9, LAST], [2, 3, 9, LAST]]
