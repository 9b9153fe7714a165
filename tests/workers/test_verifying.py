"""Drafts change how many tokens a step gives, and nothing else."""

import random

import pytest
import torch
from msgspec.structs import replace

from cypris_kernels.sampling import bias, chain, drafts, penalties, pick, truncate
from cypris_proto.config import ParallelConfig
from cypris_proto.sampling import INVALID_TOKEN, Ban, Dry, DynamicTemperature, Mirostat, Sampling, Stage
from cypris_workers.sampling import outputs, sampler
from tests.support.outputs_rig import DEVICE, SIZES, OutputsRig, tokens_of
from tests.support.threaded_ranks import ThreadedRanks

VOCAB = 12  # So few that tokens and n-grams repeat.
PROMPT = [3, 4, 5, 3, 4]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on infinities.


@pytest.fixture
def rig():
    return OutputsRig(VOCAB)


def random_sampling(rng):
    def some(count):
        return rng.sample(range(VOCAB), count)

    common = {
        "temperature": rng.choice([0, 0.6, 3]),
        "top_k": 6,
        "top_p": 0.9,
        "min_p": 0.05,
        "repetition_penalty": 3,
        "presence_penalty": 2,
        "frequency_penalty": rng.choice([-0.3, 1]),
        "logit_bias": dict.fromkeys(some(2), 2.0),
        "logprobs": rng.randrange(3),
    }
    chained = {
        "allowed_tokens": some(9),
        "banned_tokens": some(1),
        "bans": [Ban(some(2), 2, 7), *(Ban(some(1), after=some(length)) for length in (1, 1, 1, 2, 2))],
        "order": tuple(rng.sample(list(Stage), len(Stage))),
        "dry": Dry(3, 1.75, 1, rng.choice([0, 6]), some(1)),
        "no_repeat_ngram_size": rng.choice([2, 3]),
        "dynamic_temperature": DynamicTemperature(0.5, 2, 1),
        "nsigma": 2,
        "top_a": 0.1,
        "tfs": 0.95,
        "eta_cutoff": 0.01,
        "epsilon_cutoff": 0.01,
        "typical_p": 0.9,
        "smoothing_factor": 0.2,
        "xtc_probability": 0.5,
        "mirostat": Mirostat(2, 0.3, 4),
        "skew": 0.5,
    }
    settings = common | (chained if rng.random() < 0.7 else {})
    return Sampling(seed=rng.getrandbits(63), **{name: value for name, value in settings.items() if rng.random() < 0.3})


def state_of(rig, samplings):
    seen = rig.outputs._sampler._seen.device
    return [
        (rig.known(row), seen[row].tolist() if Stage.PENALTIES in sampling.busy_stages() else None)
        for row, sampling in enumerate(samplings)
    ]


def check_against_plain_steps(rig, seed, count):
    rng = random.Random(seed)
    samplings = [random_sampling(rng) for _ in range(SIZES.rows)]
    prompts = [rng.choices(range(VOCAB), k=rng.randint(1, 9)) for _ in samplings]
    plain, asked = rig.generate(prompts, samplings, count), []
    state = state_of(rig, samplings)

    def drafter(row, done):
        asked.append(row)
        most = 0 if samplings[row].mirostat else min(rng.randint(0, SIZES.drafts), count - done - 1)
        right = tokens_of(plain[row][done : done + most])
        return [token if rng.random() < 0.8 else rng.randrange(VOCAB) for token in right]

    assert rig.generate(prompts, samplings, count, drafter) == plain
    assert state_of(rig, samplings) == state
    assert len(asked) < 0.85 * count * len(samplings)
    assert rig.rows.lengths.device[rig.rows.padding_row] == 0


@pytest.mark.parametrize("seed", range(6))
def test_any_drafts_give_the_tokens_and_scores_of_plain_steps(rig, seed):
    check_against_plain_steps(rig, seed, 20)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="the test above runs the kernels")
def test_so_they_do_with_the_kernels(rig, monkeypatch):
    steps = {"add_bias": bias, "run_chains": chain, "penalize_and_scale": penalties, "truncate": truncate, "pick": pick}
    for name, module in steps.items():
        monkeypatch.setattr(sampler, name, getattr(module, f"{name}_triton"))
    monkeypatch.setattr(outputs, "accept", drafts.accept_triton)
    check_against_plain_steps(rig, 0, 5)


def test_a_line_without_a_token_ends_its_run(rig):
    only = Sampling(allowed_tokens=[0], bans=[Ban([0], start=2)])
    rig.add([PROMPT] * 2, [only, replace(only, bans=[])])
    assert rig.step({1: [0] * 4, 0: [0] * 4}).tokens == [[0] * 5, [0, 0, INVALID_TOKEN]]
    assert rig.known(0) == [*PROMPT, 0, 0, 0]


def test_a_drafter_that_equals_the_model_is_always_right(rig):
    common = Sampling(temperature=2, top_k=5, top_p=0.9, min_p=0.1, frequency_penalty=1, logit_bias={2: 2.0})
    samplings = [Sampling(temperature=0, repetition_penalty=2), *(replace(common, seed=seed) for seed in range(3))]
    samplings += [replace(each, bans=[Ban([1], start=90)]) for each in samplings]  # The same, in chains.
    rows = list(range(len(samplings)))
    rig.add([PROMPT] * len(rows), samplings)
    for _ in range(4):
        state = state_of(rig, samplings)
        guesses = rig.guess(rows, SIZES.drafts)
        assert state_of(rig, samplings) == state
        assert [tokens[:-1] for tokens in rig.step(guesses).tokens] == list(guesses.values())


def test_a_guess_without_a_finite_logit_is_token_0(rig):
    rig.add([PROMPT], [Sampling()])
    rig.rows.tokens.device[0, len(PROMPT) :] = 7
    rig.by_position[len(PROMPT)] = torch.nan
    assert rig.guess([0], 2)[0][1] == 0


@pytest.mark.skipif(DEVICE.type == "cuda", reason="these ranks run on the CPU")
def test_ranks_that_would_pick_otherwise_follow_the_first():
    ranks, sampling = ThreadedRanks(ParallelConfig(tensor_parallel_size=2)), Sampling(presence_penalty=1)
    first, second = (OutputsRig(VOCAB, peers) for peers in ranks.peers)
    second.by_token.neg_()

    def run(rig):
        rig.add([PROMPT], [sampling])
        rig.step(rig.guess([0], 3))
        rig.step({0: []}, speculating=False)
        return rig.known(0)

    alone = tokens_of(OutputsRig(VOCAB).generate([PROMPT], [sampling], 5)[0])
    assert [done.result() for done in ranks.start([lambda: run(first), lambda: run(second)])] == [PROMPT + alone] * 2
