"""The settings of sentence-transformers, in files that it writes or reads, against its own vectors."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from cypris_proto.config import EngineConfig, ModelConfig, ParallelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.outline import outline_checkpoint
from cypris_workers.loading.rank import open_rank
from cypris_workers.parallel.peers import Peers
from tests.support.loaded import describe, open_loader
from tests.support.local_engine import LocalEngine
from tests.support.mock_hub import downloads, mock_hub, use_hub
from tests.support.models import edit_json
from tests.support.poolers import assert_same, vectors_of, write_modules, write_pooler

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["A", "Some words.", "A longer text, with Capitals in it"]
ALL_MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
PROMPT = "query: "


def saved(folder, *after, model_type="bert", kind="SentenceTransformer", **settings):
    write_pooler(folder / "plain", model_type)
    (folder / "plain/chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "plain/tokenizer_config.json", chat_template=...)
    first = modules.Transformer(str(folder / "plain"), max_seq_length=200)
    getattr(library, kind)(modules=[first, *after], device="cpu", **settings).save(str(folder / "saved"))
    return folder / "saved"


def check(folder, texts=TEXTS, served=None):
    """Returns the interface."""
    theirs, engine = (
        library.SentenceTransformer(str(folder), device="cpu"),
        LocalEngine(served or folder, dtype="float32"),
    )
    pooling = engine.description.abilities.pooling
    prompt = pooling.prompts.get(pooling.default_prompt, "")
    prompts = theirs.tokenizer([prompt + (text.lower() if pooling.lower_case else text) for text in texts])["input_ids"]
    vectors = vectors_of(engine, prompts, first=0 if pooling.pools_prompt else len(prompt))
    assert_same(vectors, theirs.encode(texts, convert_to_tensor=True))
    assert pooling.width == vectors.shape[1]
    assert pooling.normalized == torch.allclose(vectors.norm(dim=1), torch.ones(()))
    return pooling


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(("model_type", "repeats"), [("bert", 1), ("llama", 4)])
def test_all_modes_joined(model_type, repeats, include_prompt, tmp_path):
    """The decoder's texts take several steps."""
    pooling, prompts = modules.Pooling(64, ALL_MODES, include_prompt), {"query": PROMPT}
    folder = saved(tmp_path, pooling, model_type=model_type, prompts=prompts, default_prompt_name="query")
    pooling = check(folder, [text * repeats for text in TEXTS])
    assert (pooling.longest, pooling.pools_prompt, pooling.default_prompt) == (200, include_prompt, "query")


@pytest.mark.parametrize("truncate_dim", [None, 10])
def test_dense_layers(truncate_dim, tmp_path):
    layers = modules.Dense(64, 96), modules.Dropout(), modules.Dense(96, 24, False, torch.nn.Identity())
    folder = saved(tmp_path, modules.Pooling(64, "cls"), *layers, modules.Normalize(), truncate_dim=truncate_dim)
    torch.save(load_file(folder / "2_Dense/model.safetensors"), folder / "2_Dense/pytorch_model.bin")
    (folder / "2_Dense/model.safetensors").unlink()
    check(folder)


@pytest.mark.parametrize("modes", [["weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token"], []])
def test_old_files(modes, tmp_path):
    write_pooler(tmp_path, "roberta")
    edit_json(tmp_path / "tokenizer_config.json", chat_template=...)
    keys = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{mode}": True for mode in modes}
    write_modules(tmp_path, "Pooling", "Normalize", **keys)
    (tmp_path / "sentence_roberta_config.json").write_text('{"max_seq_length": 75, "do_lower_case": true}')
    assert check(tmp_path).longest == 75
    (tmp_path / "modules.json").write_text("\ufeff" + (tmp_path / "modules.json").read_text() + "\r\n")
    assert describe(open_loader(tmp_path, max_model_len=100)).abilities.pooling.longest is None


def test_a_plain_encoder(tmp_path):
    write_pooler(tmp_path, "bert", "ForMaskedLM")
    edit_json(tmp_path / "tokenizer_config.json", chat_template=..., model_max_length=99)
    assert check(tmp_path).longest == 99


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokenizer_says_which_end_is_cut(side, tmp_path):
    write_pooler(tmp_path)
    write_modules(tmp_path, "Pooling")
    edit_json(tmp_path / "tokenizer_config.json", chat_template=..., truncation_side=side)
    theirs = library.SentenceTransformer(str(tmp_path), device="cpu").tokenizer.truncation_side
    assert open_loader(tmp_path).abilities.pooling.truncation_side == theirs == side


@pytest.mark.parametrize(("activation", "name"), [(None, "sigmoid"), (torch.nn.Identity(), "none")])
def test_a_cross_encoder_has_the_activation_that_it_was_saved_with(activation, name, tmp_path):
    write_pooler(tmp_path, "bert", "ForSequenceClassification", num_labels=1)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=...)
    library.CrossEncoder(str(tmp_path), activation_fn=activation, max_length=77).save(str(tmp_path / "saved"))
    pooling = describe(open_loader(tmp_path / "saved")).abilities.pooling
    assert (pooling.task, pooling.activation, pooling.longest) == ("score", name, 77)


def test_a_cross_encoder_of_modules(tmp_path):
    dense = modules.Dense(64, 1, activation_function=None, module_output_name="scores")
    folder = saved(tmp_path, modules.Pooling(64, "cls"), dense, kind="CrossEncoder")
    theirs, engine = library.CrossEncoder(str(folder), device="cpu"), LocalEngine(folder, dtype="float32")
    assert engine.description.abilities.pooling.activation == "sigmoid"
    scores = vectors_of(engine, theirs.tokenizer(["Why?"] * len(TEXTS), TEXTS)["input_ids"]).sigmoid()
    assert_same(scores[:, 0], theirs.predict([("Why?", text) for text in TEXTS], convert_to_tensor=True))


def test_the_modules_come_from_the_hub_and_a_plan_needs_only_their_configs(tmp_path, monkeypatch):
    folder = saved(tmp_path, modules.Pooling(64, "max"), modules.Dense(64, 8), modules.Normalize())
    (shutil.copytree(folder, tmp_path / "hub/me/mine") / "2_Dense/pytorch_model.bin").write_text("clutter")
    with mock_hub(tmp_path / "hub") as hub:
        use_hub(hub, tmp_path / "cache", monkeypatch)
        options, peers = ModelConfig(model="me/mine"), Peers(ParallelConfig(), 0)
        plan = open_rank(options, EngineConfig(), peers, torch.device("cpu"), outline_checkpoint)
        assert describe(plan).abilities.pooling.width == 8
        assert not [name for name in downloads(hub) if not name.endswith(".json")]
        check(folder, served="me/mine")
        assert "2_Dense/pytorch_model.bin" not in downloads(hub)


@pytest.mark.parametrize(
    ("file", "contents", "words"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.StaticEmbedding"}], "models.StaticEmbedding"),
        ("modules.json", [{"type": "custom_st.Transformer"}], "custom_st.Transformer"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": "../x"}], r"\$\[0\].path"),
        ("modules.json", {}, "modules.json: Expected `array`"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median'"),
        ("1_Pooling/config.json", None, "1_Pooling/config.json"),
        ("2_Dense/config.json", {"in_features": 9, "out_features": 8}, "takes 9 numbers"),
        ("2_Dense/config.json", {"in_features": 64, "out_features": 8, "activation_function": "my.Tanh"}, "my.Tanh"),
        ("2_Dense/config.json", {"in_features": 64, "out_features": 8, "use_residual": True}, "use_residual"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default prompt 'query'"),
        ("README.md", "", "no weights in 2_Dense"),
    ],
)
def test_what_cannot_be_followed_is_named(file, contents, words, tmp_path, caplog):
    write_pooler(tmp_path, "llama", "ForCausalLM")
    write_modules(tmp_path, "Pooling", "Dense")
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense/config.json").write_text('{"in_features": 64, "out_features": 8}')
    (tmp_path / file).unlink() if contents is None else (tmp_path / file).write_text(json.dumps(contents))
    with pytest.raises(StartupError, match=words):
        open_loader(tmp_path, task="embed")
    abilities = describe(open_loader(tmp_path)).abilities
    assert abilities.generates and not abilities.pooling and "serves no embeddings" in caplog.text
