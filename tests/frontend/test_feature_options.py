"""The options of adapters and speculation, in the shapes that Aphrodite's and vLLM's users write."""

import argparse
import json
import logging
import shlex

import pytest

from cypris.admin.model_file import read_upload
from cypris.cli.engine_options import pass_over_engine_flags, read_engine_options
from cypris.cli.parsing import RUN_GROUPS, parse
from cypris.offline.arguments import read_arguments
from cypris_proto.config import AdapterConfig, EngineConfig, HttpConfig, ModelConfig, ParallelConfig, SpeculationConfig
from cypris_proto.engine_messages import LoadModel
from cypris_proto.errors import StartupError

TWO = AdapterConfig(lora_modules=("007=/x=y", "port=org/b"))
TUNING = """
    --max-loras --max-lora-rank --lora-extra-vocab-size --lora-dtype --max-cpu-loras --long-lora-scaling-factors
    --max-prompt-adapters --max-prompt-adapter-token --num-speculative-tokens --speculative-max-model-len
    --speculative-model-quantization --speculative-draft-tensor-parallel-size --speculative-disable-by-batch-size
    --ngram-prompt-lookup-max --ngram-prompt-lookup-min --spec-decoding-acceptance-method
    --typical-acceptance-sampler-posterior-threshold --disable-logprobs-during-spec-decoding
"""
SWITCHES = "--enable-lora --lora-modules --enable-prompt-adapter --prompt-adapters --speculative-model -sc"


def read(line):
    return read_engine_options(parse(argparse.ArgumentParser(), ["m", *shlex.split(line)], RUN_GROUPS))[1]


def read_as_frontend(line):
    pass_over_engine_flags(parse(argparse.ArgumentParser(), shlex.split(line), [HttpConfig]))


def config(**keys):
    return f"-sc {shlex.quote(json.dumps(keys))}"


@pytest.fixture
def file(tmp_path):
    def flag_for(text):
        (tmp_path / "c.yaml").write_text(text)
        return f"--config {tmp_path}/c.yaml"

    return flag_for


@pytest.mark.parametrize(
    "words",
    [
        "007=/x=y port=org/b",
        "007=/x=y --lora_modules port=org/b",
        """'["007=/x=y", "port=org/b"]'""",
        """'{"name": "007", "path": "/x=y", "base_model_name": "m"}' port=org/b""",
        """'[{"name": "007", "path": "/x=y"}, {"name": "port", "path": "org/b", "base_model_name": null}]'""",
    ],
)
def test_the_shapes_of_adapters_on_a_command_line(words):
    assert read(f"--lora-modules {words}").adapters == TWO


@pytest.mark.parametrize(
    "text",
    [
        "lora_args:\n- lora_modules:\n  - 007: /x=y\n  - spare:\n  -\n  - port: org/b",
        "lora_modules:\n  007: /x=y\n  port: org/b",
        "lora-modules: [007=/x=y, port=org/b]",
        """lora_modules:\n- name: 007\n  path: /x=y\n- '{"name": "port", "path": "org/b"}'""",
    ],
)
def test_the_shapes_of_adapters_in_a_file(file, text):
    assert read(file(text)).adapters == TWO


def test_arguments_and_variables(monkeypatch):
    monkeypatch.setenv("CYPRIS_PROMPT_ADAPTERS", "s=/soft")
    monkeypatch.setenv("CYPRIS_MAX_LORA_RANK", "64")
    given = {"model": "m", "lora_modules": {"a": "/a"}, "speculative_config": {"model": "d", "revision": None}}
    engine = read_arguments(given)[2]
    assert engine.adapters == AdapterConfig(lora_modules=("a=/a",), prompt_adapters=("s=/soft",), max_lora_rank=64)
    assert engine.speculation == SpeculationConfig(speculative_model="d")


def test_vllms_object_equals_aphrodites_flags(file):
    keys = {"model": "d", "num_speculative_tokens": 3, "draft_tensor_parallel_size": 2, "quantization": "fp8"}
    keys |= {"revision": "0123", "max_model_len": 900, "disable_by_batch_size": 4}
    flags = read(
        "-tp 2 --speculative-model d --num-speculative-tokens 3 --speculative-draft-tensor-parallel-size 2 "
        "--speculative-model-quantization fp8 --speculative-revision 0123 --speculative-max-model-len 900 "
        "--speculative-disable-by-batch-size 4 --spec-decoding-acceptance-method rejection_sampler"
    )
    assert flags.speculation.drafts == 3 and flags.speculation.speculative_config is None
    assert read(f"-tp 2 {config(**keys, disable_logprobs=True, parallel_drafting=False)}") == flags
    as_yaml = "speculative_config:\n" + "".join(f"  {key}: {value}\n" for key, value in keys.items())
    assert read(f"-tp 2 {file(as_yaml)}") == flags
    assert read(f"-tp 2 {file(as_yaml)} --num-speculative-tokens 7").speculation.drafts == 7


def test_the_ways_to_ask_for_lookup(file):
    lines = ["--speculative-model [ngram]", "--speculative-method ngram", config(method="ngram_gpu")]
    lines += [config(method="ngram", model="[ngram]"), file("speculative_args:\n- speculative_model: [ngram]")]
    assert all(read(line).speculation.looks_up for line in lines)
    lookup = read(config(method="ngram", prompt_lookup_max=4, prompt_lookup_min=2)).speculation
    assert (lookup.ngram_prompt_lookup_min, lookup.ngram_prompt_lookup_max) == (2, 4)


@pytest.mark.parametrize("value", ["3", "0", "-1", "many"])
def test_no_option_of_a_feature_that_is_off_stops_a_start(value, caplog):
    caplog.set_level(logging.INFO)
    line = " ".join(f"{flag}={value}" for flag in TUNING.split())
    assert read(line) == EngineConfig()
    assert all(flag in caplog.text for flag in TUNING.split())
    read_as_frontend(line)


@pytest.mark.parametrize("word", ["", "None", "null", "{}", "[]", "false", "0"])
def test_any_word_for_off(word, caplog):
    line = " ".join(f"{flag}={word}" for flag in SWITCHES.split())
    assert read(line) == EngineConfig() and not caplog.records
    read_as_frontend(line)


def test_options_of_the_other_method_get_a_warning(caplog):
    assert read("--speculative-model d --ngram-prompt-lookup-max 0").speculation.drafts
    assert read("--speculative-model [ngram] --speculative-draft-tensor-parallel-size 4").speculation.drafts
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert "--ngram-prompt-lookup-max" in caplog.text and "--speculative-draft-tensor-parallel-size" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--lora-modules /path", "--lora-modules takes .* NAME=PATH, and '/path' is not"),
        ("--prompt-adapters a=", "--prompt-adapters takes .* NAME=PATH"),
        ("--lora-modules a=x --prompt-adapters a=y", "two adapters are named 'a'"),
        ("--lora-modules m=x", "named 'm', as the model is"),
        ("--lora-modules a=x b=y --max-cpu-loras 1", "2 adapters .* --max-cpu-loras"),
        ("""--lora-modules '{"name": "a"}'""", "--lora-modules: an adapter needs both"),
        ("""--lora-modules '{"name": "a", "pth": "x"}'""", "no 'pth'"),
        ("""--lora-modules '{"name": "a=b", "path": "x"}'""", "its name has no ="),
        ("--lora-modules '{name'", "--lora-modules: JSON is malformed"),
        ("--lora-modules [1]", "--lora-modules takes adapters as NAME=PATH"),
        ("--enable-lora --max-loras 0", "--max-loras: .*>= 1"),
        ("--enable-lora --long-lora-scaling-factors 4", "--long-lora-scaling-factors is not supported"),
        ("--speculative-model d --spec-decoding-acceptance-method typical_acceptance_sampler", "typical.* is not supp"),
        ("--speculative-model ngram --ngram-prompt-lookup-min 3 --ngram-prompt-lookup-max 2", "min 3 is above"),
        ("--speculative-method eagle3", "eagle3 needs .* --speculative-model"),
        ("--speculative-method ngram --speculative-model d", "ngram uses no model"),
        ("--speculative-model d -pp 2", "--pipeline-parallel-size"),
        (f"-tp 4 {config(model='d', draft_tensor_parallel_size=2)}", "draft_tensor_parallel_size is 2, but must be 1"),
        (config(method="eagle", model="d"), "method: 'eagle' is not one of"),
        (config(method="mtp"), "method: 'mtp' is not one of"),
        (config(model="d", num_speculative_tokens=17), "num_speculative_tokens: .*<= 16"),
        (config(model="d", tensor_parallel_size=1), "did you mean 'draft_tensor_parallel_size'"),
        (config(model="d", parallel_drafting=True), "parallel_drafting is not supported"),
        (config(num_speculative_tokens=3), "needs a model, or the method ngram"),
        (f"{config(model='d')} --speculative-model e", "model and --speculative-model differ"),
        ("-sc [1]", "takes a JSON object"),
    ],
)
def test_a_fault_names_its_flag(line, cause):
    with pytest.raises(StartupError, match=cause):
        read(line)


def test_a_frontend_cannot_switch_a_feature_on():
    with pytest.raises(StartupError, match="--lora-modules is a flag of cypris engine"):
        read_as_frontend("--lora-modules a=b")


def test_every_way_to_start_an_engine_takes_the_deterministic_mode(file, monkeypatch):
    wanted = EngineConfig(deterministic=True)
    assert read("--deterministic") == read(file("deterministic: yes")) == wanted != read("")
    assert read_arguments({"model": "m", "deterministic": True})[2] == wanted
    assert read_upload("", b"model: m\ndeterministic: true") == (
        LoadModel(ModelConfig(model="m"), wanted, ParallelConfig()),
        "",
    )
    read_as_frontend(file("deterministic: true"))  # It shares its engine's file.
    with pytest.raises(StartupError, match="--deterministic is a flag of cypris run"):
        read_as_frontend("--deterministic")
    monkeypatch.setenv("CYPRIS_DETERMINISTIC", "1")
    assert read("") == wanted != read("--no-deterministic")
