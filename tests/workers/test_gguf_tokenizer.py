"""The text interface that a GGUF file's metadata gives. tests/formats holds it to llama.cpp's vocabularies."""

import pytest

from cypris.text.detokenizer import detokenize
from cypris.text.prompt_builder import PromptBuilder
from cypris_proto.errors import StartupError
from cypris_workers.random_checkpoint.tokenizer import make_tokens
from tests.support.gguf_files import write_gguf
from tests.support.loaded import open_loader
from tests.support.models import write_tiny_model

NORMAL, UNKNOWN, CONTROL, USER, UNUSED, BYTE = range(1, 7)
BYTE_LEVEL = make_tokens(258)
PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0, "▁ab": -4.0}
SENTENCEPIECE = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]


@pytest.fixture(scope="module")
def text_of(tmp_path_factory):
    model = write_tiny_model(folder := tmp_path_factory.mktemp("original"))

    def text_of(keys, others=None, **options):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (others or {})
        path = write_gguf(folder / "model.gguf", model, metadata=metadata)
        return open_loader(path, **options).text()

    text_of.original = str(folder)
    return text_of


def byte_level(added, **keys):
    return {"tokens": [*BYTE_LEVEL, *added], "token_type": [CONTROL] * 2 + [NORMAL] * 256 + [*added.values()], **keys}


def test_control_user_and_unused_tokens(text_of):
    added = {"[INST]": CONTROL, "<think>": USER, "<|im_start|>": NORMAL, "<b>": NORMAL, "[PAD262]": UNUSED}
    prompts = PromptBuilder(text_of(byte_level(added)))
    assert prompts.from_text("[INST]<think><|im_start|>", add_bos=True) == [258, 259, 260]
    assert len(prompts.from_text("<b>", add_bos=True)) == 3
    assert prompts.vocabulary.special == {0, 1, 258, 260}
    assert detokenize(prompts.vocabulary, [259, 262]) == "<think>"


def test_every_end_token_ends(text_of):
    added = {"<|eot_id|>": CONTROL, "<|im_end|>": USER, "<eos>": NORMAL, "<turn>": CONTROL, "<message>": CONTROL}
    text = text_of(byte_level(added, eot_token_id=261, eom_token_id=262, fim_pad_token_id=10**6))
    assert text.end_tokens == [1, 258, 259, 261, 262]


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        ({"<|end|>": CONTROL, "<|user|>": CONTROL}, ["<|end|>"]),
        (dict.fromkeys(("<|end|>", "<|return|>", "<|call|>", "<|start|>"), CONTROL), ["<|return|>", "<|call|>"]),
        ({"<start_of_turn>": CONTROL, "<end_of_turn>": CONTROL, "</s>": USER}, ["<end_of_turn>"]),
    ],
    ids=["phi-3", "harmony", "gemma"],
)
def test_a_marker_ends_only_in_the_families_where_it_is_an_end(text_of, added, ends):
    keys = byte_level(added)
    keys["tokens"][1] = "<eos>"
    assert [keys["tokens"][token] for token in text_of(keys).end_tokens] == ["<eos>", *ends]


@pytest.mark.parametrize(
    ("keys", "bos"),
    [
        ({"pre": "qwen2"}, None),
        ({"pre": "qwen2", "add_bos_token": True}, 0),
        ({"pre": "llama-bpe"}, 0),
        ({"pre": "tekken", "add_bos_token": False}, None),
    ],
)
def test_bos_follows_the_file_or_else_the_family(text_of, keys, bos):
    assert text_of(keys).tokenizer.bos_id == bos


@pytest.mark.parametrize(
    ("prefixed", "pieces"),
    [(None, ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]), (False, ["<s>", "a", "bc", "▁ab", "<0xC3>", "<0xA9>"])],
)
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(text_of, prefixed, pieces):
    keys = {"model": "llama", "tokens": SENTENCEPIECE, "bos_token_id": None, "eos_token_id": None}
    keys |= {"token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(PIECES)}
    text = text_of(keys | {"scores": [0.0] * 259 + [*PIECES.values()], "add_space_prefix": prefixed})
    prompts = PromptBuilder(text)
    tokens = prompts.from_text("abc abé", add_bos=True)
    assert [SENTENCEPIECE[token] for token in tokens] == pieces
    assert (detokenize(prompts.vocabulary, tokens[1:]), text.end_tokens) == ("abc abé", [2])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "chameleon"}, "the pre-tokenizer 'chameleon'"),
        ({"model": "t5"}, "its kind is 't5'"),
        ({"merges": ["no such"]}, "merges that do not fit"),
        ({"merges": ["a b"]}, "merges that do not fit"),
        (byte_level({"a": NORMAL}), "a token twice"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused_unless_replaced(text_of, keys, cause):
    with pytest.raises(StartupError, match=f"model.gguf .*{cause}.*--tokenizer"):
        text_of(keys)
    assert len(PromptBuilder(text_of(keys, tokenizer=text_of.original)).from_text("</s>a", add_bos=True)) == 2


def test_a_file_that_names_no_splitting_is_served_with_a_warning(text_of, caplog):
    assert len(PromptBuilder(text_of({"pre": None})).from_text("a+1", add_bos=True)) == 3
    assert "does not say how its text is split" in caplog.text


def test_the_template_and_sampling_defaults(text_of):
    others = {"tokenizer.chat_template": "{{ eos_token }}", "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    text = text_of({}, others)
    assert PromptBuilder(text).from_messages([], {}, add_bos=False).tokens == [1]
    assert text.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert PromptBuilder(text_of({}, others, chat_template="{{ bos_token }}")).from_messages(
        [], {}, add_bos=False
    ).tokens == [0]
