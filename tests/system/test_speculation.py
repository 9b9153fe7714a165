"""Speculation through the real processes, with real models."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL
from tests.support.server import Server

pytestmark = pytest.mark.slow

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 6, "maxItems": 6}
STORY = "Once upon a time, there was a little girl who"
REQUESTS = [
    {"prompt": "def fibonacci(n):\n", "temperature": 0, "logprobs": 2},
    {"prompt": "one, two, three, four, five, one, two, three,", "temperature": 0, "stop": "five, one"},
    {"prompt": 'Colours: ["red", "green", "blue"]\nTwice that: ', "temperature": 0, "guided_json": SCHEMA},
    {"prompt": STORY, "seed": 1, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3, "n": 2},
]


def answers(server):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        replies = list(pool.map(lambda fields: server.complete(max_tokens=24, **fields), REQUESTS))
    texts = [[(choice.text, choice.finish_reason) for choice in reply.choices] for reply in replies]
    return texts, [reply.usage.completion_tokens for reply in replies], replies[0].choices[0].logprobs.token_logprobs


def serve(*flags):
    """In float32, where the number of tokens in a step changes no rounding that could tip a choice."""
    return Server("run", LARGER, "--dtype", "float32", "--max-model-len", 256, *flags)


@pytest.fixture(scope="module")
def plain():
    with serve() as server:
        return answers(server)


@pytest.mark.parametrize(
    ("flags", "least_accepted"),
    [
        (("--speculative-model", SMOL, "--num-speculative-tokens", 3), 0.4),
        (("--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3})), 0.02),
    ],
    ids=["draft model", "n-gram"],
)
def test_answers_are_those_without_drafts(flags, least_accepted, plain):
    with serve(*flags, "--fixed-draft-length") as server:
        texts, counts, logprobs = answers(server)
        accepted, drafted = (server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft"))
    assert (texts, counts) == plain[:2] and logprobs == pytest.approx(plain[2], abs=1e-3)
    assert texts[1][0][1] == "stop" and least_accepted < accepted / drafted < 1
