import argparse
import shlex

import pytest

from cypris.cli.flags import read_group
from cypris.cli.legacy import check_legacy_flags
from cypris.cli.reference import options_page
from cypris.cli.serve import Services
from cypris_proto.config import EngineConfig, HttpConfig, ModelConfig
from cypris_proto.errors import StartupError


def read(line):
    arguments = Services(engine=True, frontends=True).parse(argparse.ArgumentParser(), shlex.split(line))
    return check_legacy_flags(arguments), *(
        read_group(arguments, group) for group in (ModelConfig, EngineConfig, HttpConfig)
    )


def test_a_command_line_written_for_aphrodite():
    notice, model, engine, http = read(
        "--enforce-eager org/model -gmu 0.95 --max_model_len=4096 --dtype HALF --served-model-name a b -tp 1 "
        """--enable-chunked-prefill true --rope-scaling '{"type": "linear", "factor": 2}' --api-keys sk_a-b """
        """--allowed-origins '["http://a", "http://b"]' --single-user-mode false --block-size 32 """
        "--swap-space 4 --cpu-offload-gb 0.0"
    )
    scaling = {"type": "linear", "factor": 2}
    assert model == ModelConfig(model="org/model", dtype="half", served_model_name=("a", "b"), rope_scaling=scaling)
    assert engine == EngineConfig(enforce_eager=True, gpu_memory_utilization=0.95, max_model_len=4096, block_size=32)
    assert http == HttpConfig(api_keys=("sk_a-b",), allowed_origins=("http://a", "http://b"))
    assert "--enable-chunked-prefill" in notice


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("-q None", "none"),
        ("--quantization=gptq-marlin", "gptq_marlin"),
        ("-q compressed_tensors", "compressed-tensors"),
    ],
)
def test_the_spellings_of_quantization(words, value):
    assert read(f"m {words}")[1].quantization == value


def test_flags_beat_variables_except_for_the_key(monkeypatch):
    variables = {"CYPRIS_MODEL": "m", "CYPRIS_HOST": "h", "APHRODITE_API_KEY": "k", "CYPRIS_PORT": "tcp://service:80"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _, model, _, http = read("--host flag --api-key flag")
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
        ("m -tp 2", "--tensor-parallel-size 2 is not supported"),
    ],
)
def test_bad_values_name_their_flag(line, cause):
    with pytest.raises(StartupError, match=cause):
        read(line)


def test_the_options_page_is_up_to_date(pytestconfig):
    assert (pytestconfig.rootpath / "docs/options.md").read_text() == options_page() + "\n", "run make options-page"
