import argparse
import logging
import shlex

import pytest

from cypris.cli.engine_options import pass_over_engine_flags, read_engine_options
from cypris.cli.flags import read_group
from cypris.cli.parsing import RUN_GROUPS, parse
from cypris.cli.reference import options_page
from cypris.offline.arguments import read_arguments
from cypris_proto.byte_sizes import GIB, MIB, parse_size
from cypris_proto.config import EngineConfig, HttpConfig, ModelConfig, ParallelConfig
from cypris_proto.errors import StartupError


def read(line):
    arguments = parse(argparse.ArgumentParser(), shlex.split(line), RUN_GROUPS)
    return *read_engine_options(arguments), read_group(arguments, HttpConfig)


def test_a_command_line_written_for_aphrodite(caplog):
    caplog.set_level(logging.INFO)
    model, engine, parallel, http = read(
        "--enforce-eager org/model -gmu 0.95 --max_model_len=4096 --dtype HALF --served-model-name a b -tp 2 "
        """--enable-chunked-prefill true --rope-scaling '{"type": "linear", "factor": 2}' --api-keys sk_a-b """
        """--allowed-origins '["http://a", "http://b"]' --single-user-mode false --block-size 32 """
        "--swap-space 4 --cpu-offload-gb 0.0"
    )
    scaling = {"type": "linear", "factor": 2}
    assert model == ModelConfig(model="org/model", dtype="half", served_model_name=("a", "b"), rope_scaling=scaling)
    assert engine == EngineConfig(
        enforce_eager=True, gpu_memory_utilization=0.95, max_model_len=4096, block_size=32, swap_space=4
    )
    assert parallel == ParallelConfig(tensor_parallel_size=2)
    assert http == HttpConfig(api_keys=("sk_a-b",), allowed_origins=("http://a", "http://b"))
    assert "--enable-chunked-prefill" in caplog.text


def test_values_that_ask_for_nothing_in_all_their_spellings():
    line = "m -tp 1.0 -pp 1.0 -dp 1.0 --distributed-executor-backend MP --kv-cache-dtype AUTO --cpu-offload-gb 0.0"
    assert read(line) == read("m")


@pytest.mark.parametrize(("value", "gibibytes"), [("0.5", 0.5), ("1e9", 2**20), ("-1", 0), ("nan", 0), ("some", 0)])
def test_no_swap_space_stops_a_start(value, gibibytes, caplog):
    caplog.set_level(logging.INFO)
    assert read(f"m --swap-space={value}")[1].swap_space == gibibytes
    assert ("Ignoring --swap-space" in caplog.text) == (gibibytes == 0)


def test_the_spellings_of_a_size():
    assert {parse_size(text, "") for text in ("8GiB", "8G", "8 GB", "8g", "8Gi", "8192MiB", "8589934592")} == {8 * GIB}
    assert [parse_size(text, "") for text in ("1.5M", ".5 TB", "4096B")] == [3 * MIB // 2, 512 * GIB, 4096]


def test_a_layer_split_in_the_environment_counts_only_with_stages(monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "20,12")
    assert (read("m")[2].pipeline_layers, read("m -pp 2")[2].pipeline_layers) == (None, "20,12")
    with pytest.raises(StartupError, match="is for --pipeline-parallel-size 2, not 3"):
        read("m -pp 3")
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "[20; 12]")
    assert read("m")[2] == ParallelConfig()


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("-q None", "none"),
        ("--quantization=gptq-marlin", "gptq_marlin"),
        ("-q compressed_tensors", "compressed-tensors"),
    ],
)
def test_the_spellings_of_quantization(words, value):
    assert read(f"m {words}")[0].quantization == value


@pytest.mark.parametrize(
    ("words", "task"),
    [
        ("--task None --runner auto --convert none --pooler-config {} --mm-processor-kwargs null", "auto"),
        ("--task GENERATE --runner generate --override-pooler-config=", "generate"),
        ("--task embedding", "embed"),
        ("--task classify", "score"),
        ("--runner pooling", "pooling"),
        ("--runner pooling --convert embed --task auto", "embed"),
        ("--runner pooling --task score", "score"),
    ],
)
def test_the_spellings_of_a_task(words, task):
    assert read(f"m {words}")[0] == ModelConfig(model="m", task=task)


@pytest.mark.parametrize(
    ("value", "count"),
    [
        *[(value, 4) for value in ("image=4,video=0", '{"image": 4}', '{"image": {"count": 4, "width": 512}}')],
        *[(value, None) for value in ("", "{}", "video=1", "image=-1", "image", "{", "[1]", '{"image": null}')],
        ("image=0", 0),
        (f"image={10**30}", 2**16),
    ],
)
def test_no_limit_on_images_stops_a_start(value, count):
    model = read(f"m --limit-mm-per-prompt={shlex.quote(value)} --language-model-only=maybe")[0]
    assert model == ModelConfig(model="m", limit_mm_per_prompt=None if count is None else {"image": count})


def test_a_task_and_limits_from_a_file_and_from_keywords(tmp_path):
    (file := tmp_path / "c.yaml").write_text("runner: pooling\nconvert: classify\nlimit_mm_per_prompt:\n  image: 2\n")
    assert read(f"m --config {file}")[0] == ModelConfig(model="m", task="score", limit_mm_per_prompt={"image": 2})
    assert [read(f"m --config {file} {flag}")[0].task for flag in ("--task generate", "--runner pooling")] == [
        "generate",
        "score",
    ]
    given = {"model": "m", "runner": "pooling", "convert": "embed", "override_pooler_config": {"normalize": False}}
    assert read_arguments(given)[1] == ModelConfig(model="m", task="embed", pooler_config={"normalize": False})


def test_a_frontend_passes_over_the_flags_for_tasks_and_images():
    words = shlex.split(
        "--task generate --language-model-only --limit-mm-per-prompt image=1 --pooler-config {} --port 1"
    )
    pass_over_engine_flags(arguments := parse(argparse.ArgumentParser(), words, [HttpConfig]))
    assert read_group(arguments, HttpConfig).port == 1


def test_flags_beat_variables_except_for_the_key(monkeypatch):
    variables = {"CYPRIS_MODEL": "m", "CYPRIS_HOST": "h", "APHRODITE_API_KEY": "k", "CYPRIS_PORT": "tcp://service:80"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model, _, _, http = read("--host flag --api-key flag")
    assert (model.model, http) == ("m", HttpConfig(host="flag", api_keys=("k",)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "--model is required"),
        ("--api-keys key org/model", "Give it first"),
        ("a --model b", "two models"),
        ("m -gmu 90", "--gpu-memory-utilization: .*<= 1"),
        ("m -gmu nan", "--gpu-memory-utilization"),
        ("m --port web", "--port"),
        ("m --dtype int8", "--dtype: 'int8' is not one of auto"),
        ("m --rope-scaling linear", "--rope-scaling"),
        ("m -q aqlm", "--quantization: 'aqlm' is not one of awq, "),
        ("m --data-parallel-rank 1", "--data-parallel-rank is not supported"),
        ("m --task reward", "--task: 'reward' is not one of auto"),
        ("m --convert reward", "--convert reward is not supported"),
        ("m --runner generate --convert embed", "--convert and --runner ask for different tasks"),
        ("m --pooler-config mean", "--pooler-config"),
        ("m -tp 1.5", "--tensor-parallel-size"),
        ("m -tp 64 -pp 64", "4096 ranks"),
        ("m --pipeline-layers 20,12", "--pipeline-layers.* is for --pipeline-parallel-size 2, not 1"),
        ("m --kv-cache-memory 8", "--kv-cache-memory: 8 alone would be bytes.*8GiB"),
        ("m --kv-cache-memory 0G", "--kv-cache-memory: '0G' is no memory"),
        ("m --kv-cache-memory-bytes 8gigs", "--kv-cache-memory: '8gigs' is not a size"),
    ],
)
def test_bad_values_name_their_flag(line, cause):
    with pytest.raises(StartupError, match=cause):
        read(line)


def test_the_options_page_is_up_to_date(pytestconfig):
    assert (pytestconfig.rootpath / "docs/options.md").read_text() == options_page() + "\n", "run make options-page"
