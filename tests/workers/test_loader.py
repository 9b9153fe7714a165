"""Checkpoints as people really have them: they load, or the error says what is wrong."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cypris_proto.config import ParallelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint import stored
from cypris_workers.parallel.peers import Peers
from tests.support.loaded import load, open_loader, same_weights, weights_of
from tests.support.models import edit_json, edit_tensors, write_tiny_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    write_tiny_model(tmp_path)
    return tmp_path


def opened(folder, **options):
    description, model = load(folder, device="cpu", **options)
    return description, weights_of(model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({DOWN: None}, f"lacks {DOWN}"),
        ({DOWN: torch.zeros(64, 64)}, r"has shape \[64, 64\], but the config implies \[64, 128\]"),
        ({DOWN: torch.zeros(64, 128, dtype=torch.int8)}, f"model.safetensors lacks {DOWN}_scale"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, "does not account for: model.layers.2"),
    ],
)
def test_wrong_tensors_are_named(folder, changes, cause):
    edit_tensors(folder, changes)
    with pytest.raises(StartupError, match=cause):
        opened(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["BertModel"]}, "BertModel is not supported"),
        ({"architectures": ["LlamaEncoderModel"]}, "LlamaEncoderModel is not supported"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_wrong_configs_are_named(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        opened(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_file_that_is_cut_short_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(StartupError, match=name):
        opened(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(folder, encoding):
    (folder / "chat_template.jinja").write_text("{{ messages }}\né")
    expected = open_loader(folder).text()
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text() + "\n\n" * (path.suffix == ".json"), encoding, newline="\r\n")
    assert opened(folder) and open_loader(folder).text() == expected


def test_the_template_named_tool_use_comes_along(folder):
    named = [{"name": name, "template": f"{{{{ '{name}' }}}}"} for name in ("rag", "tool_use", "default")]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    files = open_loader(folder).text().tokenizer
    assert (files.chat_template, files.tool_template) == ("{{ 'default' }}", "{{ 'tool_use' }}")
    assert open_loader(folder, chat_template="{{ 1 }}").text().tokenizer.tool_template is None


def test_shards_stale_buffers_and_other_formats_beside_them(folder, tmp_path_factory):
    _, expected = opened(folder)
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert same_weights(opened(folder)[1], expected)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(StartupError, match=r"part-1\.safetensors is listed"):
        opened(folder)


def test_two_models_in_one_folder_are_not_mixed(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "b.safetensors").write_bytes((folder / "a.safetensors").read_bytes())
    with pytest.raises(StartupError, match=r"is in both a\.safetensors and b\.safetensors"):
        opened(folder)
    (folder / "quantize_config.json").write_text('{"model_file_base_name": "b"}')
    assert HEAD in opened(folder)[1]


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_what_a_quantizer_left_beside_plain_weights_is_ignored(folder, load_format):
    _, expected = opened(folder, load_format=load_format)
    (folder / "quant_config.json").write_text('{"w_bit": 4, "version": "GEMV"}')
    (folder / "quantize_config.json").write_text("")
    (folder / "model.gguf").write_text("GGUF")
    edit_json(folder / "config.json", compression_config={"quant_method": "other"})
    (folder / "model.safetensors").rename(folder / ("weights.safetensors" if load_format == "auto" else "gone"))
    assert same_weights(opened(folder, load_format=load_format)[1], expected)


def without_safetensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize(
    ("files", "index"),
    [(["pytorch_model.bin"], False), (["a.bin", "b.bin"], True), (["a.bin", "b.bin"], False), (["weights.pt"], False)],
)
def test_weights_that_torch_saved(folder, files, index, monkeypatch):
    _, expected = opened(folder)
    tensors = without_safetensors(folder)
    tensors[DOWN] = torch.cat([torch.ones(3, 64), tensors[DOWN].T])[3:].T  # Views are saved as views.
    homes = {name: files[number % len(files)] for number, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensor for name, tensor in tensors.items() if homes[name] == file}, folder / file)
    if index:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt"):
        torch.save(range(3), folder / name)
    monkeypatch.setattr(stored, "COPIED_AT_ONCE", 1000)
    assert same_weights(opened(folder)[1], expected)


def test_load_format_picks_the_kind_of_file(folder):
    _, expected = opened(folder)
    torch.save({"state_dict": expected | {DOWN: torch.ones(64, 128)}}, folder / "pytorch_model.bin")
    assert same_weights(opened(folder)[1], expected)
    assert opened(folder, load_format="pt")[1][DOWN].eq(1).all()
    without_safetensors(folder)
    for load_format, cause in (("safetensors", r"no \.safetensors file"), ("gguf", "no GGUF file")):
        with pytest.raises(StartupError, match=cause):
            opened(folder, load_format=load_format)


def test_a_pickle_that_has_code_or_is_cut_short_is_refused(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(folder / "made"),)

    tensors, path = without_safetensors(folder), folder / "pytorch_model.bin"
    torch.save(tensors | {"extra": MakesAFolder()}, path)
    with pytest.raises(StartupError, match=r"pytorch_model\.bin holds code \(os\.makedirs\)"):
        opened(folder)
    assert not (folder / "made").exists()
    torch.save(tensors, path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is cut short"):
        opened(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_no_file_stays_mapped(folder, file):
    if file.endswith(".bin"):
        torch.save(without_safetensors(folder), folder / file)
    loader = open_loader(folder, device="cpu")
    assert str(folder) not in Path("/proc/self/maps").read_text()
    loader.allocate()
    loader.fill()
    loader.finish()
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_tensors_decide_whether_the_head_is_tied(folder):
    _, untied = opened(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert same_weights(opened(folder)[1], untied)
    for embedding in (untied[HEAD], None):
        edit_tensors(folder, {EMBEDDING: embedding})
        _, tied = opened(folder)
        assert HEAD not in tied and torch.equal(tied[EMBEDDING], untied[HEAD])


def test_dummy_weights_need_no_file_and_follow_the_seed(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="has no weights"):
        opened(folder)
    first, again, other = (opened(folder, load_format="dummy", seed=seed)[1] for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


def test_end_tokens_are_the_union_and_sampling_defaults_are_inherited(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9], temperature=0.6, top_k=None, repetition_penalty=0)
    text = open_loader(folder).text()
    assert (text.end_tokens, text.sampling_defaults) == ([1, 7, 8, 9], {"temperature": 0.6})


def test_a_tokenizer_without_tokenizer_json_is_converted(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="--tokenizer"):
        opened(folder)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert json.loads(open_loader(folder).text().tokenizer.definition)["model"]["vocab"] == vocabulary


def test_only_the_first_rank_reports_on_the_model(folder, caplog):
    caplog.set_level("INFO")
    options = {"device": "cpu", "max_model_len": 1024, "kv_cache_dtype": "fp8", "cpu_offload_gb": 1}
    parallel = ParallelConfig(tensor_parallel_size=2)
    open_loader(folder, Peers(parallel, 1), **options)
    assert not caplog.records
    open_loader(folder, Peers(parallel, 0), **options)
    for words in ("YaRN", "FP8 KV cache", "Ignoring --cpu-offload-gb", "Weights of the first rank"):
        assert caplog.text.count(words) == 1
