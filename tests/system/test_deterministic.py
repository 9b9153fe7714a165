"""--deterministic through the real processes: a reply in a crowd is, number for number, the reply alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL, VOCAB, write_tiny_model
from tests.support.server import Server

pytestmark = pytest.mark.slow

STORY = "The lighthouse keeper climbed the hundred and twelve steps every evening, and wrote the weather in a book. "
TEXTS = [STORY * 3, "Once", STORY + "One night", "3 facts about old maps:", "def fibonacci(n):"]


def assert_company_changes_nothing(server, prompts, patterns=()):
    """The first crowd's prompts are cut at other places than the lone ones. The second finds them in the cache.

    The first prompts' replies are held to the `patterns`.
    """

    def ask(index, salt):
        sampling = {"temperature": index % 2, "seed": index, "logprobs": 1 + 4 * index, "ignore_eos": True}
        if index < len(patterns):
            sampling |= {"guided_regex": patterns[index], "ignore_eos": False}
        reply = server.complete(prompts[index], max_tokens=12, cache_salt=salt, **sampling)
        return reply.choices[0], reply.usage.prompt_tokens_details.cached_tokens

    indices = range(len(prompts))
    alone = [ask(index, f"alone {index}")[0] for index in indices]
    with ThreadPoolExecutor(len(prompts)) as pool:
        for _ in range(2):
            together, cached = zip(*pool.map(lambda index: ask(index, "together"), indices), strict=True)
            assert list(together) == alone
    assert cached[0] >= 48
    return alone


def test_a_real_model():
    with Server("run", SMOL, "--deterministic", "--max-num-batched-tokens", 40) as server:
        greedy, drawn, *_ = assert_company_changes_nothing(server, TEXTS, ["[0-9]{20}", "[A-Z ]{200}"])
    assert greedy.text.isdigit() and drawn.text.isupper()


def test_three_ranks(tmp_path):
    write_tiny_model(tmp_path, hidden_size=96, num_attention_heads=6, num_key_value_heads=3)
    prompts = [random.Random(length).choices(range(2, VOCAB), k=length) for length in (150, 1, 40, 64, 17)]
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 40, "--kv-cache-memory", "64MiB"]
    with Server("run", tmp_path, "--deterministic", "-tp", 3, *flags) as server:
        assert_company_changes_nothing(server, prompts)
