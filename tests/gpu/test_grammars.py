"""Masks through the real processes on a card, where steps overlap and sampling is replayed from graphs."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from cypris_workers.random_checkpoint import write_checkpoint
from tests.support.server import Server

pytestmark = pytest.mark.gpu

PATTERN = r"[0-9]{3}(-[a-c]{2}[A-C]){6}"
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 10, "maximum": 49}, "minItems": 5, "maxItems": 5}
KINDS = [{"guided_regex": PATTERN}, {"guided_json": SCHEMA}, {"ignore_eos": True}]


@pytest.mark.parametrize("drafter", [None, "[ngram]", "itself"])
def test_constrained_and_free_requests_share_steps(drafter, tmp_path):
    write_checkpoint("tiny", tmp_path, "bf16")
    flags = ["--kv-cache-memory", "1GiB", "--max-model-len", 1024]
    if drafter:
        flags += ["--speculative-model", tmp_path if drafter == "itself" else drafter, "--fixed-draft-length"]

    def complete(seed):
        return server.complete(prompt=[300 + seed] * (1 + seed), seed=seed, max_tokens=200, **KINDS[seed % 3])

    with (
        Server("run", tmp_path, *flags, CYPRIS_DEVICE="cuda") as server,
        ThreadPoolExecutor(48) as pool,
    ):
        texts = [reply.choices[0].text for reply in pool.map(complete, range(192))]
    assert all(re.fullmatch(PATTERN, text) for text in texts[::3]) and len(set(texts[::3])) == 64
    assert all([10 <= number < 50 for number in json.loads(text)] == [True] * 5 for text in texts[1::3])
    assert all(len(text) > 800 for text in texts[2::3])
