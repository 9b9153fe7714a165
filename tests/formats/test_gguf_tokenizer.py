"""The vocabularies that llama.cpp ships, against the ids that it ships with them and those that it gives now."""

import random

import gguf
import pytest

from cypris.text.detokenizer import detokenize
from cypris.text.vocabulary import Vocabulary as Spellings
from cypris_workers.checkpoint.gguf.header import read_header
from cypris_workers.checkpoint.gguf.tokenizer import Vocabulary
from tests.formats.llama_cpp import source, tokenize

pytestmark = pytest.mark.formats

NAMES = ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "command-r", "deepseek-coder", "mpt", "refact", "starcoder"]
NAMES += ["phi-3", "deepseek-llm"]
PIECES = [
    *(" " * length for length in (1, 1, 1, 2, 3, 7, 16, 17, 40)),
    *("\n", "\n\n", "\r\n", "\t", ".", "...", "====", "'s", "'LL", "/", "1", "2024", "1234567"),
    *("the", "Hello", "unbelievable", "camelCase", "aaaaaaa", "naïve", "Привет", "日本語", "한국어", "🦙"),
]


def shipped(name):
    return source() / "models" / f"ggml-vocab-{name}.gguf"


@pytest.mark.parametrize("name", NAMES)
def test_its_own_cases(name):
    tokenizer, _ = Vocabulary(read_header(path := shipped(name))[0]).build()
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40 and [tokenizer.encode(text).ids for text in texts] == expected
    assert [detokenize(Spellings(tokenizer), tokens) for tokens in expected] == texts


def assert_agrees_on_a_mixed_text(path, *markers):
    tokenizer, settings = Vocabulary(read_header(path)[0]).build()
    text = "".join(random.Random(0).choices([*PIECES, *markers, settings["bos_token"], settings["eos_token"]], k=5000))
    assert tokenizer.encode(text).ids == tokenize(path, text)


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "deepseek-llm"])
def test_a_long_text_with_control_tokens(name):
    assert_agrees_on_a_mixed_text(shipped(name))


def test_phi_3s_markers_swallow_blanks():
    assert_agrees_on_a_mixed_text(shipped("phi-3"), "<|user|>", "<|end|>", "</s>")


def test_gemmas_way_with_sentencepiece(tmp_path):
    """It puts no space before a text, and has runs of blanks as tokens that are matched whole."""
    values = read_header(shipped("llama-spm"))[0].values
    added = {"<start_of_turn>": 3, "<end_of_turn>": 3, "\n": 4, "\n\n": 4, "  ": 4, "   ": 4, "<table>": 4}
    writer = gguf.GGUFWriter(path := tmp_path / "gemma.gguf", "gemma2")
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list([*values["tokenizer.ggml.tokens"], *added])
    writer.add_token_types([*values["tokenizer.ggml.token_type"], *added.values()])
    writer.add_token_scores(values["tokenizer.ggml.scores"] + [-1000.0] * len(added))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert_agrees_on_a_mixed_text(path, *added)


@pytest.mark.parametrize("name", ["tekken", "smollm", "dbrx", "megrez", "default", "gpt-4o", "deepseek-v3"])
def test_splittings_that_it_ships_no_vocabulary_for(name, tmp_path):
    old, new = (len(text).to_bytes(8, "little") + text.encode() for text in ("llama-bpe", name))
    (path := tmp_path / "renamed.gguf").write_bytes(shipped("llama-bpe").read_bytes().replace(old, new))
    assert read_header(path)[0].values["tokenizer.ggml.pre"] == name
    assert_agrees_on_a_mixed_text(path)
