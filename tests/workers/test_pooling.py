"""Encoders, classifiers and decoders that pool, against transformers, on whatever device there is."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from cypris_proto.engine_messages import TokenRequest
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from tests.support.families import NATIVE
from tests.support.gguf_files import write_gguf
from tests.support.loaded import describe, open_loader
from tests.support.local_engine import SMALL, LocalEngine, RanksEngine
from tests.support.models import edit_json, edit_tensors, reference_logprobs, write_tiny_model
from tests.support.poolers import (
    assert_same,
    last_tokens_of,
    means_of,
    pooled_request,
    prompts_of,
    states_of,
    vectors_of,
    write_modules,
    write_pooler,
)

WHOLE, CHUNKED = prompts_of(1, 5, 17, 48, 33, 2, 1, 20), prompts_of(1, 5, 130, 17, 48, 97)
CLASSIFIER = "ForSequenceClassification"


def engine_of(folder, **options):
    return LocalEngine(folder, **{"dtype": "float32"} | options)


def logits_of(model, prompts):
    return torch.cat([model(torch.tensor([prompt])).logits for prompt in prompts])


@pytest.mark.parametrize("head", ["", "ForMaskedLM", CLASSIFIER])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert"])
def test_encoders(model_type, head, tmp_path):
    """RoBERTa's positions skip the padding token."""
    model, prompts = write_pooler(tmp_path, model_type, head), [*WHOLE, [7, 1, 1, 9, 1, 8], [1, 5]]
    engine = engine_of(tmp_path)
    assert_same(vectors_of(engine, prompts), (logits_of if head == CLASSIFIER else means_of)(model, prompts))
    description = engine.description
    assert description.architecture == type(model).__name__
    assert description.default_length == (258 if model_type in ("bert", "distilbert") else 256)
    assert not description.abilities.generates and "logits and sampler" not in description.ranks[0].memory.buffers


@pytest.mark.parametrize(("model_type", "second_type"), [("bert", 1), ("roberta", 0)])
def test_the_second_text_has_its_own_token_type_if_the_model_has_one(model_type, second_type, tmp_path):
    model, prompts = write_pooler(tmp_path, model_type, CLASSIFIER, num_labels=1), prompts_of(9, 30, 5)
    types = [torch.tensor([[0] * 4 + [second_type] * (len(prompt) - 4)]) for prompt in prompts]
    expected = [
        model(torch.tensor([each]), token_type_ids=own).logits for each, own in zip(prompts, types, strict=True)
    ]
    assert_same(vectors_of(engine := engine_of(tmp_path), prompts, second_segment=4), torch.cat(expected))
    assert_same(vectors_of(engine, prompts), logits_of(model, prompts))


def test_an_old_checkpoint(tmp_path):
    model = write_pooler(tmp_path, "bert", "ForPreTraining")
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors | {"bert.embeddings.position_ids": torch.arange(258)[None]}, tmp_path / "pytorch_model.bin")
    edit_json(tmp_path / "config.json", architectures=..., layer_norm_eps=...)
    assert_same(vectors_of(engine_of(tmp_path), WHOLE), means_of(model, WHOLE))


@pytest.mark.parametrize("family", NATIVE)
@pytest.mark.slow
def test_every_native_decoder_embeds_without_its_head(family, tmp_path):
    model = write_tiny_model(tmp_path, NATIVE[family][0], **NATIVE[family][1])
    expected, engine = last_tokens_of(model, CHUNKED), engine_of(tmp_path, task="embed")
    assert_same(vectors_of(engine, CHUNKED), expected)
    assert engine.model.lm_head is None
    model.base_model.save_pretrained(tmp_path)
    assert_same(vectors_of(engine_of(tmp_path), CHUNKED), expected)


@pytest.mark.parametrize("architecture", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_a_decoder_without_prefix_or_head_embeds_with_chunks_and_cache_hits(architecture, tmp_path):
    model = write_pooler(tmp_path, "qwen3", head_dim=32)
    write_modules(tmp_path, "Pooling", "Normalize", pooling_mode_lasttoken=True)
    edit_json(tmp_path / "config.json", architectures=[architecture])
    assert_same(vectors_of(engine := engine_of(tmp_path), CHUNKED), expected := last_tokens_of(model, CHUNKED))
    (again,) = engine.serve([pooled_request(engine, 0, CHUNKED[2])])
    assert again.cached_tokens == 128 and not engine.description.abilities.generates
    assert_same(again.vector, expected[2])


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_a_decoder_as_a_cross_encoder(model_type, tmp_path):
    model = write_pooler(tmp_path, model_type, CLASSIFIER, num_labels=3)
    assert_same(vectors_of(engine := engine_of(tmp_path), CHUNKED), logits_of(model, CHUNKED))
    assert (engine.description.abilities.pooling.task, engine.description.abilities.pooling.width) == ("score", 3)
    padded = [*WHOLE[1], *[engine.description.abilities.pooling.unread_end] * 2]
    assert_same(vectors_of(engine, WHOLE[1:2]), logits_of(model, [padded]))


@pytest.mark.parametrize("options", [{}, {"speculative_model": "[ngram]"}])
def test_a_model_generates_and_embeds_in_the_same_steps_while_pages_are_short(options, tmp_path):
    model = write_tiny_model(tmp_path)
    write_modules(tmp_path, "Pooling", pooling_mode_mean_tokens=True)
    engine, greedy = engine_of(tmp_path, sizes=replace(SMALL, pages=12), **options), Sampling(temperature=0)
    requests = [TokenRequest(index, prompt, len(prompt), 40, greedy) for index, prompt in enumerate(prompts_of(70, 60))]
    results = engine.serve(requests + [pooled_request(engine, *each) for each in enumerate(CHUNKED, 2)])
    assert_same(torch.stack([result.vector for result in results[2:]]), means_of(model, CHUNKED))
    for result in results[:2]:
        assert result.tokens[-40:] == reference_logprobs(model, result.tokens)[-40:].argmax(1).tolist()
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("first", [0, 3, 50])
@pytest.mark.parametrize("kind", ["CLS", "MAX", "MEAN"])
def test_pooling_across_chunks_from_a_first_token(kind, first, tmp_path):
    model, prompts = write_pooler(tmp_path, "llama"), prompts_of(130, 51, 97)
    engine = engine_of(tmp_path, pooler_config={"pooling_type": kind, "normalize": False})
    pool = {
        "CLS": lambda states: states[0],
        "MAX": lambda states: states.amax(0),
        "MEAN": lambda states: states.mean(0),
    }
    expected = torch.stack([pool[kind](states_of(model, prompt)[first:]) for prompt in prompts])
    for _ in range(2):  # Then the cache has what precedes the first token.
        assert_same(vectors_of(engine, prompts, first=first), expected)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", {"is_causal": False}),
        ("mistral", {"is_causal": False, "sliding_window": 7}),
        ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 14, "sliding_window_pattern": 2}),
    ],
)
def test_a_decoder_that_asks_for_it_sees_ahead(model_type, settings, tmp_path):
    model = write_pooler(tmp_path, model_type, head_dim=16, **settings)
    edit_json(tmp_path / "config.json", **settings)  # Releases of transformers differ in the window that they save.
    assert not torch.allclose(states_of(model, [5, 6])[0], states_of(model, [5, 7])[0])
    assert_same(vectors_of(engine_of(tmp_path), WHOLE), means_of(model, WHOLE))


def test_a_causal_lm_that_asks_for_it_sees_ahead_in_what_it_embeds(tmp_path, caplog):
    model = write_pooler(tmp_path, "qwen2", "ForCausalLM", is_causal=False)
    write_modules(tmp_path, "Pooling", "Normalize", pooling_mode_lasttoken=True)
    engine = engine_of(tmp_path)
    assert [len(result.tokens) for result in engine.generate(WHOLE[3:4], 2, Sampling())] == [50]
    assert_same(vectors_of(engine, WHOLE), last_tokens_of(model, WHOLE))
    assert "text is generated with causal attention" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "head", "expected"),
    [("bert", "", means_of), ("roberta", CLASSIFIER, logits_of), ("llama", "", last_tokens_of)],
)
def test_three_ranks_by_two_stages(model_type, head, expected, tmp_path):
    model = write_pooler(tmp_path, model_type, head)
    assert_same(vectors_of(RanksEngine(tmp_path, 3, stages=2, dtype="float32"), WHOLE), expected(model, WHOLE))


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=str)
@pytest.mark.parametrize(("model_type", "expected"), [("bert", means_of), ("llama", last_tokens_of)])
def test_narrow_numbers(model_type, expected, options, tmp_path):
    model = write_pooler(tmp_path, model_type)
    likeness = torch.cosine_similarity(vectors_of(engine_of(tmp_path, **options), WHOLE), expected(model, WHOLE))
    assert likeness.min() > (0.999 if "dtype" in options else 0.9)


def test_a_gguf_file_embeds(tmp_path):
    write_gguf(tmp_path / "m.gguf", model := write_tiny_model(tmp_path))
    vectors = vectors_of(engine_of(tmp_path / "m.gguf", task="embed"), CHUNKED)
    assert torch.cosine_similarity(vectors, last_tokens_of(model, CHUNKED)).min() > 0.9


def test_a_tied_table_may_be_saved_as_the_head(tmp_path):
    model = write_tiny_model(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, {"model.embed_tokens.weight": None, "lm_head.weight": model.lm_head.weight})
    assert_same(vectors_of(engine_of(tmp_path, task="embed"), WHOLE), last_tokens_of(model, WHOLE))


def test_drawn_weights(tmp_path):
    write_pooler(tmp_path, "bert", CLASSIFIER)
    (tmp_path / "model.safetensors").unlink()
    assert len(vectors_of(engine_of(tmp_path, load_format="dummy"), WHOLE).unique(dim=0)) > 1


def test_a_state_that_is_not_finite_spoils_only_its_own_prompt(tmp_path):
    model, tensors = write_pooler(tmp_path), load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine, prompts = engine_of(tmp_path), [WHOLE[1], [5, 0, 6], WHOLE[2], [0], *WHOLE]
    results = engine.serve([pooled_request(engine, *each) for each in enumerate(prompts)])
    assert [index for index, result in enumerate(results) if "not finite" in (result.error or "")] == [1, 3]
    expected = means_of(model, [prompt for prompt in prompts if 0 not in prompt])
    assert_same(torch.stack([result.vector for result in results if not result.error]), expected)


@pytest.mark.parametrize(
    ("model_type", "head", "keys", "options", "words"),
    [
        ("bert", "", {"position_embedding_type": "relative_key"}, {}, "position_embedding_type 'relative_key'"),
        ("bert", "", {"model_type": "mpnet", "architectures": ["MPNetModel"]}, {}, "MPNetModel"),
        ("bert", "", {"model_type": "mpnet", "architectures": ["MPNetModel"]}, {"task": "embed"}, "MPNetModel cannot"),
        ("bert", "", {"architectures": ["BertForTokenClassification"]}, {}, "head of a BertForTokenClassification"),
        ("bert", "", {"architectures": [f"Bert{CLASSIFIER}"]}, {}, "lacks classifier.bias"),
        ("bert", "", {"hidden_size": "wide"}, {}, "not that of a BertModel"),
        ("bert", "", {}, {"task": "generate"}, "no head that predicts"),
        ("bert", "", {}, {"task": "score"}, "no classifier"),
        ("bert", "", {}, {"enable_lora": True}, "--enable-lora"),
        ("bert", "", {}, {"speculative_model": "[ngram]"}, "speculative decoding"),
        ("bert", "", {}, {"pooler_config": {"step_tag_id": 1}}, "unknown field `step_tag_id`"),
        ("bert", "", {}, {"pooler_config": {"pooling_type": "ALL"}}, "pooling type 'ALL'"),
        ("bert", "", {}, {"pooler_config": {"normalize": True, "use_activation": False}}, "mean the same"),
        ("bert", "", {}, {"pooler_config": {"dimensions": 65}}, "cannot be cut to 65"),
        ("bert", CLASSIFIER, {}, {"pooler_config": {"normalize": True}}, "this model scores"),
        ("bert", CLASSIFIER, {"sbert_ce_default_activation_function": "my.Own"}, {}, "activation my.Own"),
        ("llama", CLASSIFIER, {}, {"task": "generate"}, "no head that predicts"),
        ("llama", "ForCausalLM", {}, {"task": "score"}, "no classifier"),
        ("llama", "ForCausalLM", {}, {"task": "generate", "pooler_config": {"normalize": True}}, "cannot apply"),
    ],
)
def test_refusals(model_type, head, keys, options, words, tmp_path):
    write_pooler(tmp_path, model_type, head)
    edit_json(tmp_path / "config.json", **keys)
    with pytest.raises(StartupError, match=words):
        open_loader(tmp_path, **options)


@pytest.mark.parametrize(
    ("head", "options", "expected"),
    [
        ("", {}, ("embed", 64, False, "none")),
        ("", {"pooler_config": {"use_activation": True, "dimensions": 8, "softmax": None}}, ("embed", 8, True, "none")),
        ("ForTokenClassification", {"task": "embed"}, ("embed", 64, False, "none")),
        (CLASSIFIER, {"task": "embed"}, ("embed", 64, False, "none")),
        (CLASSIFIER, {"task": "pooling"}, ("score", 2, False, "none")),
        (CLASSIFIER, {"task": "score", "pooler_config": {"softmax": True}}, ("score", 2, False, "softmax")),
    ],
)
def test_what_the_options_make_of_an_encoder(head, options, expected, tmp_path):
    write_pooler(tmp_path, "bert", head)
    pooling = describe(open_loader(tmp_path, **options)).abilities.pooling
    assert (pooling.task, pooling.width, pooling.normalized, pooling.activation) == expected
