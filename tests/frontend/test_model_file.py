"""What POST /v1/model/load takes."""

import json

import pytest
from urllib3 import encode_multipart_formdata

from cypris.admin.model_file import read_upload
from cypris.errors import ApiError
from cypris_proto.config import AdapterConfig, EngineConfig, LogConfig, ModelConfig, ParallelConfig
from cypris_proto.engine_messages import LoadModel
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint, EngineLaunch

OPTIONS = {"model": "org/é😀", "max_model_len": 4096, "tensor-parallel-size": 2, "lora_modules": [{"a": "/x"}]}
YAML = (
    "model: org/é😀\nmax_model_len: 4K\ntensor-parallel-size: 2\nlora_modules:\n- a: /x\nuse_v2_block_manager: true\n"
)
EXPECTED = LoadModel(
    ModelConfig(model="org/é😀"),
    EngineConfig(max_model_len=4096, adapters=AdapterConfig(lora_modules=("a=/x",))),
    ParallelConfig(tensor_parallel_size=2),
)


def form(**fields):
    body, content_type = encode_multipart_formdata(fields)
    return content_type, body


@pytest.mark.parametrize(
    "upload",
    [
        ("application/json", json.dumps(OPTIONS).encode()),
        ("", json.dumps(OPTIONS, indent="\t", ensure_ascii=False).encode()),
        ("application/x-www-form-urlencoded", YAML.encode()),  # As curl --data-binary labels it.
        form(config_file=("c.yaml", YAML.encode())),
        form(config_file=("c.yaml", YAML.replace("\n", "\r\n").encode("utf-8-sig"))),
        form(config_file=("é.yaml", YAML.replace("\n", "\r\n").encode("utf-16"), "text/yaml"), other="x"),
        form(request='{"max_model_len": 4096}', config_file=("c.yaml", YAML.replace("4K", "8K").encode())),
    ],
    ids=range(7),
)
def test_each_shape_of_upload_and_no_variable_counts(upload, monkeypatch):
    for name in ("CYPRIS_MODEL", "CYPRIS_CONFIG", "CYPRIS_TOKENIZER"):
        monkeypatch.setenv(name, "first")
    assert read_upload(*upload) == (EXPECTED, "")


def test_the_servers_options_are_ignored_by_name():
    change, note = read_upload("", f"{YAML}port: 1\nadmin_key: hush\ndevice: tpu".encode())
    assert change == EXPECTED and "Ignored port, admin_key, device" in note and "hush" not in note


@pytest.mark.parametrize(
    ("upload", "status", "cause"),
    [
        (("", b""), 400, "model: it is required"),
        (("", b"model: m\nmax_modle_len: 5"), 400, "the body, line 2: .*did you mean 'max_model_len'"),
        (("", b"model: m\nconfig: other.yaml"), 400, "no option 'config'"),
        (("", b"model: m\nworker_cls: a.b"), 400, "worker_cls a.b is not supported"),
        (("", b"model: \xff"), 400, "not UTF-8"),
        (("", b"model: m\nrope_scaling: {factor: 99999999999999999999999}"), 400, "serialize ints"),
        (("", b"#" * (2**20 + 1)), 413, "limit"),
        (form(config_file=("c.yaml", b"model: m\ndtype: int3")), 400, "config_file, line 2: dtype"),
        (form(config=("c.yaml", b"model: m")), 400, "config_file: it is required"),
        (("multipart/form-data", b"model: m"), 400, "not a whole multipart form"),
        (("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="request"'), 400, "whole"),
    ],
    ids=range(11),
)
def test_a_fault_is_named(upload, status, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        read_upload(*upload)
    assert refusal.value.status == status


@pytest.mark.parametrize("trusts", [False, True])
def test_a_later_model_keeps_what_describes_the_server(trusts):
    model = ModelConfig(model="first", device="cpu", revision="1", trust_remote_code=trusts)
    first = EngineLaunch(LogConfig(), model, EngineConfig(metrics_prefix="vllm"), ParallelConfig(), Endpoint("ipc://e"))
    later = first.with_model(EXPECTED.model, EXPECTED.engine, EXPECTED.parallel)
    assert later.model == ModelConfig(model="org/é😀", device="cpu")
    assert (later.engine.metrics_prefix, later.engine.max_model_len, later.parallel.ranks) == ("vllm", 4096, 2)
    trusting = ModelConfig(model="m", trust_remote_code=True), EngineConfig(), ParallelConfig()
    if trusts:
        assert first.with_model(*trusting).model.trust_remote_code
    else:
        with pytest.raises(StartupError, match="started with --trust-remote-code"):
            first.with_model(*trusting)
