"""GGUF through the real processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.gguf_files import smol_vocabulary, write_gguf
from tests.support.mock_hub import downloads, mock_hub
from tests.support.models import SMOL, reference_logprobs, write_tiny_model
from tests.support.server import Server

NEAR_TIE = 0.15
MESSAGES = [{"role": "user", "content": "Name the capital of France in one word."}]
TEXTS = [
    "It's 12345 o'clock, and WE'LL see:  two spaces,\ttabs\r\n\n  and 3.14159 ",
    "naïve cafe\u0301 Ελληνικά 日本語のテキスト ½ ٣٤ 🦙👩‍👩‍👧",
    "<|im_start|>user\n def f(x):\n        return x**2<|im_end|> <|endoftext|><|im_end",
]
PRINT_GROWTH = r"""
import re, sys
from tests.support.loaded import open_loader
def memory(name):
    return 1024 * int(re.search(name + r":\s+(\d+)", open("/proc/self/status").read())[1])
loader = open_loader(sys.argv[1], device="cpu")
before = memory("VmRSS")
loader.allocate(), loader.fill()
print(memory("VmHWM") - before)
"""


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def server(tokenizer, reference, tmp_path_factory):
    """A folder with SmolLM2 in Q8_0, a useless config.json and no tokenizer."""
    folder = tmp_path_factory.mktemp("smol")
    write_gguf(folder / "smol.gguf", reference, lambda key: Type.Q8_0, smol_vocabulary(tokenizer))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with Server("run", folder) as started:
        yield started


def assert_greedy(reference, prompt, answer):
    lines = reference_logprobs(reference, prompt + answer)[-len(answer) :]
    assert (lines.amax(1) - lines[range(len(answer)), answer]).max() < NEAR_TIE


@pytest.mark.parametrize("text", TEXTS)
def test_ids_are_the_original_tokenizers(server, text):
    original = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    assert server.send("/v1/tokenize", {"prompt": text})[2]["tokens"] == original.encode(text).ids


def test_a_completion_is_greedy(server, tokenizer, reference):
    prompt = "The lighthouse keeper climbed the steps every evening, and"
    text = server.complete(prompt, max_tokens=12, temperature=0).choices[0].text
    assert_greedy(reference, tokenizer.encode(prompt), tokenizer.encode(text))


def test_chat_follows_the_template_and_stops(server, tokenizer, reference):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert server.send("/v1/tokenize", {"messages": MESSAGES})[2]["tokens"] == prompt
    (choice,) = server.chat(MESSAGES, temperature=0, max_tokens=48).choices
    assert (choice.finish_reason, "Paris" in choice.message.content) == ("stop", True)
    assert_greedy(reference, prompt, tokenizer.encode(choice.message.content + tokenizer.eos_token))


def test_loading_holds_no_second_copy_even_as_mapped_pages(server):
    growth = int(subprocess.check_output([sys.executable, "-c", PRINT_GROWTH, server.model]))
    assert 0.9 < growth / Path(server.model, "smol.gguf").stat().st_size < 1.4


def test_a_tag_on_the_hub_is_downloaded_and_served(tmp_path):
    model = write_tiny_model(tmp_path / "original")
    for kind in (Type.Q8_0, Type.Q4_0):
        write_gguf(tmp_path / f"me/tiny/tiny-{kind.name}.gguf", model, lambda key, kind=kind: kind)
    with mock_hub(tmp_path) as hub:
        with Server("run", "me/tiny:q4_0", HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(tmp_path / "cache")) as server:
            (choice,) = server.complete([5, 6, 7], max_tokens=1, temperature=0, logprobs=0).choices
        assert downloads(hub) == ["tiny-Q4_0.gguf"]
    best = reference_logprobs(model, [5, 6, 7, 0])[-1].max().item()
    assert choice.logprobs.token_logprobs == [pytest.approx(best, abs=0.05)]
