"""SillyTavern's requests, and each sampler's effect on a real model's text, through the real processes."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL
from tests.support.server import Server
from tests.support.sillytavern import CONTROLS, ORDER, SWITCHED_ON, generate, request_body

pytestmark = pytest.mark.clients

STORY = "Narrator: The door creaked open, and the"
LOOP = "red green blue " * 6 + "red"
NEUTRAL = {"temp": 1, "top_p": 1, "top_k": -1, "rep_pen": 1, "seed": 1, "ignore_eos_token": True, "stop": []}


@pytest.fixture(scope="module")
def server():
    with Server("run", SMOL, "--dtype", "float32") as started:
        yield started
        assert "Traceback" not in started.log


def texts(server, prompt, max_tokens=8, **settings):
    body = request_body("aphrodite", server.model, prompt, max_tokens=max_tokens, **NEUTRAL | settings)
    return generate(server, body)[0]


def test_it_connects_and_counts_tokens(server):
    (card,) = server.send("/v1/models")[2]["data"]
    counted = server.send("/v1/tokenize", {"model": card["id"], "prompt": STORY})[2]
    assert counted["count"] == len(counted["tokens"]) == server.complete(STORY, max_tokens=1).usage.prompt_tokens


@pytest.mark.parametrize("kind", ["aphrodite", "vllm"])
def test_its_defaults_give_the_same_swipes_and_probabilities_streamed_or_not(server, kind):
    bodies = [
        request_body(kind, server.model, STORY, stream=on, probabilities=True, n=3, seed=7) for on in (False, True)
    ]
    (swipes, tokens), (streamed_swipes, streamed_tokens) = (generate(server, body) for body in bodies)
    assert swipes == streamed_swipes and len(set(swipes)) == 3
    assert "".join(text for text, _ in tokens) == "".join(text for text, _ in streamed_tokens) == swipes[0]
    for (text, top), (_, streamed_top) in zip(tokens, streamed_tokens, strict=True):
        assert text in top and len(top) >= bodies[0]["logprobs"]
        assert top == pytest.approx(streamed_top, abs=1e-3)


@pytest.mark.parametrize("kind", ["aphrodite", "vllm"])
def test_every_control_is_served_at_its_ends(server, kind):
    ends = [{name: end} for name, (_, values, _) in CONTROLS.items() for end in values]
    ends += [{name: values[side] for name, (_, values, _) in CONTROLS.items()} for side in (0, -1)]
    bodies = [
        request_body(kind, server.model, STORY, stream=stream, max_tokens=3, probabilities=True, **others | settings)
        for others in ({}, SWITCHED_ON | {"mirostat_mode": 2})
        for settings in ends
        for stream in (False, True)
    ]
    bodies = list({repr(body): body for body in bodies}.values())
    with ThreadPoolExecutor(32) as pool:
        for body, (swipes, tokens) in zip(bodies, pool.map(lambda body: generate(server, body), bodies), strict=True):
            assert len(swipes) == body["n"] and 1 <= len(tokens) <= 3, body


def likeliest(server):
    """The first token's alternatives and their probabilities, best first."""
    (top,) = server.complete(STORY, max_tokens=1, temperature=0, logprobs=20).choices[0].logprobs.top_logprobs
    return {text: math.exp(logprob) for text, logprob in top.items()}


def test_each_filter_keeps_the_tokens_that_it_should(server):
    top = likeliest(server)
    words, shares = list(top), list(top.values())
    cut = (shares[2] + shares[3]) / 2
    kept = [
        ({"top_k": 3}, words[:3]),
        ({"top_p": sum(shares[:3]) - 1e-4}, words[:3]),
        ({"min_p": cut / shares[0]}, words[:3]),
        ({"top_a": cut / shares[0] ** 2}, words[:3]),
        ({"epsilon_cutoff": cut * 1e4}, words[:3]),
        ({"mirostat_mode": 2, "mirostat_tau": -math.log2(cut) / 2}, words[:3]),
        ({"top_k": 3, "banned_tokens": server.send("/tokenize", {"prompt": words[0]})[2]["tokens"]}, words[1:4]),
        ({"top_k": 3, "xtc_probability": 1, "xtc_threshold": 0.01}, words[2:3]),
        ({"tfs": 0}, words[:1]),
        ({"nsigma": 0.001}, words[:1]),
        ({"smoothing_factor": 1000}, words[:1]),
        ({"dynatemp": True, "min_temp": 0, "max_temp": 5, "dynatemp_exponent": 100}, words[:1]),
        ({"min_p": cut / shares[0], "temp": 5, "temperature_last": True}, words[:3]),
        ({"min_p": cut / shares[0], "temp": 5, "samplers_priorities": ORDER[::-1]}, words[:3]),
    ]
    for settings, expected in kept:
        assert set(texts(server, STORY, 1, n=24, **settings)) == set(expected), settings
    assert len(set(texts(server, STORY, 1, n=24, min_p=cut / shares[0], temp=5, temperature_last=False))) > 10
    (typical,) = set(texts(server, STORY, 1, n=24, typical_p=0))
    assert typical != words[0]


def test_eta_cuts_the_tail_and_skew_moves_along_the_ids(server):
    def draws(**fields):
        reply = server.complete(
            STORY, max_tokens=1, n=32, seed=1, logprobs=0, return_tokens_as_token_ids=True, **fields
        )
        scores = [choice.logprobs for choice in reply.choices]
        return [int(one.tokens[0].removeprefix("token_id:")) for one in scores], [
            one.token_logprobs[0] for one in scores
        ]

    hot = {"temperature": 5, "temperature_last": True}
    assert min(draws(**hot, eta_cutoff=20)[1]) > -10 > min(draws(**hot)[1])
    low, plain, high = (sum(draws(skew=skew)[0]) for skew in (-3, 0, 3))
    assert 2 * low < plain < high / 2


@pytest.mark.parametrize(
    "settings",
    [
        {"dry_multiplier": 0.8},
        {"no_repeat_ngram_size": 3},
        {"rep_pen": 3},
        {"freq_pen": 2},
        {"banned_strings": ["n b"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_repetition_controls_break_a_loop(server, settings):
    (looping,), (broken,) = texts(server, LOOP, 15, temp=0), texts(server, LOOP, 15, temp=0, **settings)
    assert looping == " green blue red" * 5 != broken


def test_dry_stops_at_breakers_and_at_its_range(server):
    for settings in ({"dry_sequence_breakers": '[" red", " blue"]'}, {"dry_penalty_last_n": 2}):
        assert texts(server, LOOP, 6, temp=0, dry_multiplier=0.8, **settings) == [" green blue red" * 2]


def test_a_phrase_is_banned_whole_and_a_word_not_within_others(server):
    def answer(prompt, **fields):
        return server.complete(prompt, max_tokens=4, temperature=0, **fields).choices[0].text

    liberty = "The Statue of Liberty stands in the city of"
    assert answer(liberty).startswith(" New York")
    for field in ("banned_strings", "banned_phrases", "bad_words"):
        text = answer(liberty, **{field: ["New York"]})
        assert text.startswith(" New") and "New York" not in text
    assert answer(liberty, bad_words=["Yor"]) == answer(liberty) != answer(liberty, banned_strings=["Yor"])
