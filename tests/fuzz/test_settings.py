"""A checkpoint or an adapter with damaged settings opens, or is refused with a reason."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from cypris_proto.adapters import AdapterSource
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.adapters.own_text import BaseText, gather_text
from cypris_workers.checkpoint.repository import Repository
from cypris_workers.loading.matching import Whole
from cypris_workers.models.families import read_family
from cypris_workers.runner.start import load_runner
from tests.fuzz.mutation import UNUSUAL, VALUES, damaged_tree, rounds, survives
from tests.fuzz.opening import opens, resent
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.families import NATIVE
from tests.support.loaded import open_loader
from tests.support.local_engine import SMALL
from tests.support.models import VOCAB, edit_json, write_tiny_model
from tests.support.packers import awq, bitsandbytes, eight_bits, gptq, pack_quantized, write_quantized
from tests.support.poolers import SHAPE, write_modules, write_pooler

CONFIG_KEYS = "rope_scaling rope_parameters sliding_window layer_types quantization_config text_config".split()  # noqa: SIM905
QUANTIZATION_KEYS = ["format", "version", "block_size", "weight_block_size", "block_structure", "kv_cache_scheme"]
GPTQ = {"bits": 4, "group_size": 24, "sym": True, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
SCHEME = {"targets": ["Linear", "re:.*_proj"], "weights": {"type": "int", "num_bits": 4, "group_size": 32}}
QUANTIZED = {
    "gptq": (gptq(4, 24, index=False), {"quant_method": "gptq", **GPTQ, "dynamic": {"+:.*q_proj": {"bits": 4}}}),
    "awq": (awq(), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}),
    "compressed": (pack_quantized(), {"quant_method": "compressed-tensors", "config_groups": {"a": SCHEME}}),
    "fp8": (eight_bits(torch.float8_e4m3fn, (32, 32)), {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "nf4": (bitsandbytes(), {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return folder, write_tiny_model(folder)


def write_files(folder, files):
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))


def count_opened(folder, names, count, open_it, keys=()):
    """In each round, one of these JSON files is damaged."""
    assert open_it(folder)
    opened = 0
    for rng in rounds(count):
        whole = (path := folder / rng.choice(names)).read_text()
        path.write_text(text := json.dumps(damaged_tree(rng, json.loads(whole), VALUES + UNUSUAL, keys)))
        with survives((path.name, text), StartupError):
            opened += bool(open_it(folder))
        path.write_text(whole)
    return opened


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("config.json", {"rope_scaling": "\ud800"}, "not valid JSON"),
        ("config.json", {"num_hidden_layers": 2**62}, "num_hidden_layers"),
        ("config.json", {"hidden_size": 2**31 - 1, "intermediate_size": 2**31 - 1}, "sizes that no tensor can have"),
        ("model.safetensors.index.json", {"weight_map": {"a": "model.safetensors", "b": "b" * 300}}, "is not there"),
        ("tokenizer_config.json", {"additional_special_tokens": 2}, "no list of tokens"),
    ],
)
def test_settings_that_no_model_has(base, tmp_path, name, changes, reason):
    folder = shutil.copytree(base[0], tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text("{}")
    edit_json(folder / name, **changes)
    with pytest.raises(StartupError, match=reason):
        opens(folder)


@pytest.mark.slow
def test_a_models_own_files(base, tmp_path):
    folder = shutil.copytree(base[0], tmp_path / "model")
    index = {"weight_map": {"lm_head.weight": "model.safetensors", "model.norm.weight": "model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    names = [*["config.json"] * 3, "generation_config.json", "tokenizer_config.json", "model.safetensors.index.json"]
    keys = [*CONFIG_KEYS, "added_tokens_decoder", "additional_special_tokens", "top_k", "temperature", "pad_token"]
    assert count_opened(folder, names, 120, opens, keys) > 10


@pytest.mark.slow
def test_each_familys_config():
    configs = [
        json.loads(transformers.AutoConfig.for_model(kind, **SHAPE | {"num_key_value_heads": 2} | own).to_json_string())
        for kind, own in NATIVE.values()
    ]
    built = 0
    for rng in rounds(400):
        config = rng.choice(configs)
        damaged = damaged_tree(rng, config, VALUES + UNUSUAL[:-1], CONFIG_KEYS) | {"model_type": config["model_type"]}
        changes = {key: value for key, value in damaged.items() if config.get(key) != value}
        with survives((config["model_type"], changes), StartupError):
            family = read_family(damaged)
            built += bool(Whole.of(family, family.decoder(ModelConfig(model="a"))))
    assert built > 50


@pytest.mark.slow
@pytest.mark.parametrize("method", QUANTIZED)
def test_quantization_settings(tmp_path, method):
    write_quantized(tmp_path, QUANTIZED[method][0], whole := QUANTIZED[method][1])
    assert opens(tmp_path)
    opened = 0
    for rng in rounds(30):
        settings = damaged_tree(rng, whole, VALUES + UNUSUAL, QUANTIZATION_KEYS)
        edit_json(tmp_path / "config.json", quantization_config=settings)
        with survives(settings, StartupError):
            opened += opens(tmp_path)
    assert opened > 3


@pytest.mark.slow
def test_sentence_transformers_settings(tmp_path):
    write_pooler(tmp_path)
    write_modules(tmp_path, "Pooling", "Dense", "Normalize", pooling_mode=["mean"], include_prompt=False)
    (tmp_path / "2_Dense").mkdir()
    save_file(
        {"linear.weight": torch.ones(8, 64), "linear.bias": torch.ones(8)}, tmp_path / "2_Dense/model.safetensors"
    )
    files = {
        "2_Dense/config.json": {"in_features": 64, "out_features": 8, "activation_function": "torch.nn.Tanh"},
        "config_sentence_transformers.json": {"prompts": {"q": "Q: "}, "default_prompt_name": "q", "truncate_dim": 4},
        "sentence_bert_config.json": {"max_seq_length": 32, "do_lower_case": True},
    }
    write_files(tmp_path, files)
    assert count_opened(tmp_path, [*files, "modules.json", "1_Pooling/config.json"], 120, opens) > 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "soft prompt"])
def test_an_adapters_config(base, tmp_path, kind):
    load_runner(loader := open_loader(base[0], enable_lora=True, enable_prompt_adapter=True), SMALL)
    library = loader.open_library()
    if kind == "lora":
        write_lora(tmp_path, base[1], rank_pattern={"q_proj": 2}, alpha_pattern={r"layers\.0\..*": 3})
        edit_json(tmp_path / "adapter_config.json", target_modules=".*_proj", exclude_modules=["lm_head"])
    else:
        write_soft_prompt(tmp_path, base[1])

    def load(folder):
        library.drop(1)
        return resent(library.load(1, AdapterSource(kind, "a", str(folder))))

    assert count_opened(tmp_path, ["adapter_config.json"], 60, load) > 3


@pytest.mark.slow
def test_an_adapters_own_tokens(base, tmp_path):
    served = BaseText(open_loader(base[0]).text(), None, False)
    added = {"added_tokens_decoder": {str(VOCAB): {"content": "<|turn|>", "special": True, "lstrip": False}}}
    files = {
        "tokenizer_config.json": {"eos_token": "<|turn|>", "bos_token": "<s>", "chat_template": "{{ 1 }}", **added},
        "added_tokens.json": {"<|done|>": VOCAB + 1},
        "generation_config.json": {"eos_token_id": [1, VOCAB], "top_k": 5},
    }
    write_files(tmp_path, files)

    def read(folder):
        return resent(gather_text(served, Repository(str(folder)), folder, VOCAB + 2))

    assert count_opened(tmp_path, list(files), 60, read) > 3
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={str(VOCAB): {}})
    with pytest.raises(StartupError, match="list of added tokens is not valid"):
        read(tmp_path)
