"""Drafts never change a token, and are made as far as they pay."""

import random

import pytest

from cypris_proto.description import DrafterDescription, Sizes
from cypris_proto.sampling import Mirostat, Sampling
from tests.support.drafting_rig import DraftingRig
from tests.support.fake_worker import VOCAB
from tests.support.scheduler_rig import alone

LOOKUP, MODEL = DrafterDescription("ngram"), DrafterDescription("draft_model", 0.15)
HEAD = DrafterDescription("eagle3", 0.03)
ROOMY = Sizes(max_model_len=1024, rows=64, step_tokens=256, page_size=16, pages=2048)


@pytest.mark.parametrize("seed", range(90))
def test_random_loads_get_the_tokens_of_plain_decoding(seed):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (9, None), (6,)])
    pages = len(windows) * rng.choice([16, 24, 100])
    sizes = Sizes(64, rng.randint(1, 5), rng.choice([3, 8, 32]), 4, pages, host_pages=rng.choice([0, 30]))
    chance, options = rng.choice([0.2, 0.7, 1]), {"num_speculative_tokens": rng.choice([1, 3, 16])}
    options |= {"fixed_draft_length": rng.random() < 0.6, "windows": windows, "depth": rng.randint(1, 4)}
    rig = DraftingRig(sizes, [LOOKUP, MODEL, HEAD][seed % 3], lambda _: chance, lambda _: rng.uniform(1, 2), **options)
    aborted, stems = set(), [[]]
    for _ in range(12):
        prompt = rng.choice(stems)[: rng.randint(0, 30)] + rng.choices(range(VOCAB), k=rng.randint(1, 6))
        request = rig.add(prompt, rng.randint(1, 64 - len(prompt)), stop_tokens=rng.choice([[], [], [3]]))
        stems.append(prompt + alone(request)[0])
        for _ in range(rng.randint(0, 20)):
            rig.turn()
        if rng.random() < 0.15 and not request.finished:
            rig.scheduler.remove(request)
            aborted.add(request)
    rig.finish()

    for request in set(rig.requests) - aborted:
        assert (rig.tokens(request), rig.outputs[request][-1].finish) == alone(request)
    tally = rig.drafting.tally
    assert tally.emitted == tally.accepted + tally.verifications
    assert tally.accepted == tally.drafted if chance == 1 else tally.accepted <= tally.drafted


def card(drafter, per_token, noise=0.05):
    """Step times: bound by memory at first, and by arithmetic from 1 / per_token tokens on."""
    rng = random.Random(0)

    def seconds(step):
        def one_pass(tokens):
            return max(1 + 0.1 * per_token * tokens, per_token * tokens)

        drafting = 0
        if step.catch_up:
            drafting = one_pass(sum(count for _, _, count in step.catch_up)) + max([1, *step.drafts]) - 1
        return (one_pass(sum(step.counts)) + drafter.relative_size * drafting) * rng.uniform(1 - noise, 1 + noise)

    return seconds


def speedup(drafter, chance, per_token, users=1, prompt=30, output=150, requests=4, **options):
    times = []
    for own in (options, {"speculative_disable_by_batch_size": 1}):
        rig = DraftingRig(ROOMY, drafter, chance, card(drafter, per_token), depth=3, **own)
        rig.worker._seen = lambda *_: ()  # Checking the model's cache takes most of the time.
        for number in range(max(users, requests)):
            rig.add(random.Random(number).choices(range(VOCAB), k=prompt), output)
            while len(rig.scheduler.waiting) + len(rig.scheduler.running) >= users:
                rig.turn()
        rig.finish()
        times.append(rig.now)
    return times[1] / times[0]


@pytest.mark.parametrize("drafter", [LOOKUP, MODEL, HEAD], ids=lambda drafter: drafter.method)
@pytest.mark.parametrize(
    "load",
    [
        {"chance": lambda _: 0, "per_token": 0.01},
        {"chance": lambda _: 0, "per_token": 0.5},
        {"chance": lambda _: 0.3, "per_token": 0.5},
        {"chance": lambda tokens: len(tokens) % 12 < 2, "per_token": 0.5},
        {"chance": lambda _: 0.8, "per_token": 0.2, "users": 8, "requests": 16, "output": 80},
        {"chance": lambda _: 0.8, "per_token": 0.1, "prompt": 400, "output": 6, "requests": 8},
    ],
    ids=["never right", "never right on a CPU", "seldom right", "brief luck", "busy", "short answers"],
)
def test_drafts_that_do_not_pay_cost_at_most_five_percent(drafter, load):
    assert speedup(drafter, **load) > 0.95


@pytest.mark.parametrize(("drafter", "least"), [(LOOKUP, 3.2), (MODEL, 1.8), (HEAD, 2.8)])
def test_good_drafts_come_near_the_best_fixed_length(drafter, least):
    assert speedup(drafter, lambda _: 0.85, 0.01) > least


def test_drafts_start_again_when_a_text_becomes_predictable():
    assert speedup(LOOKUP, lambda tokens: len(tokens) > 130, 0.3, output=500, requests=1) > 1.8


@pytest.mark.parametrize(("drafter", "prompt"), [(LOOKUP, 10), (HEAD, 10), (HEAD, 40)])
def test_a_stall_in_the_first_step_with_drafts_does_not_end_them(drafter, prompt):
    usual, stalls = card(drafter, 0.01), [200]

    def seconds(step):
        return stalls.pop() if stalls and step.drafts else usual(step)

    rig = DraftingRig(ROOMY, drafter, lambda _: 0.85, seconds)
    rig.worker._seen = lambda *_: ()
    for number in range(10):
        rig.add([number] * prompt, 150)
        rig.finish()
    assert not stalls and rig.drafting.tally.accepted > 300


def test_a_drafter_reads_a_cached_prefix_only_once():
    rig = DraftingRig(ROOMY, MODEL, lambda _: 1, fixed_draft_length=True)
    first = rig.add(random.Random(0).choices(range(VOCAB), k=300), 40)
    rig.finish()
    assert [count for step in rig.steps for _, _, count in step.catch_up][:3] == [256, 46, 2]
    rig.steps.clear()
    rig.add([*first.tokens, 1, 2], 20)
    rig.finish()
    assert max(count for step in rig.steps for _, _, count in step.catch_up) <= ROOMY.page_size + 3


def test_limits_keep_requests_from_drafts():
    def drafted(drafter=LOOKUP, users=1, sampling=None, **options):
        rig = DraftingRig(ROOMY, drafter, lambda _: 1, fixed_draft_length=True, **options)
        for _ in range(users):
            rig.add([1] * 10, 50, sampling)
        rig.finish()
        return rig.drafting.tally.drafted

    assert drafted() == drafted(speculative_disable_by_batch_size=2) == 40
    assert drafted(users=2, speculative_disable_by_batch_size=2) == 0
    assert drafted(sampling=Sampling(mirostat=Mirostat(5, 0.1, 10))) == 0
    assert drafted(DrafterDescription("draft_model", 0.1, longest_length=20)) == 7
