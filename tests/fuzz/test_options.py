"""An operator's file, upload or size is read, or refused with a reason."""

import json

import msgspec
import pytest
import yaml
from urllib3 import encode_multipart_formdata

from cypris.admin.model_file import read_upload
from cypris.cli.config_file import ConfigFile
from cypris.cli.parsing import run_flags
from cypris.errors import BadRequestError
from cypris_proto.byte_sizes import parse_size
from cypris_proto.engine_messages import LoadModel
from cypris_proto.errors import StartupError
from cypris_proto.text_files import decode_text
from tests.fuzz.mutation import UNUSUAL, VALUES, damaged_bytes, damaged_text, damaged_tree, rounds, survives

OPTIONS = {"model": "./a", "max_model_len": "4K", "tensor-parallel-size": 2, "gpu_memory_utilization": 0.5}
OPTIONS |= {"lora_modules": [{"a": "/x"}, {"name": "b", "path": "/y"}], "served_model_name": ["m", "n"], "seed": 1}
OPTIONS |= {"rope_scaling": {"type": "yarn", "factor": 2.0}, "enforce_eager": True, "use_v2_block_manager": True}
OPTIONS |= {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
SECTIONS = "basic_args:\n- model: &m ./a  # Its folder.\n- tokenizer: *m\n---\napi:\n  port: 80\n  api_keys: [a, 'b']\n"
YAML_WORDS = ["&m ", "*m", "<<: ", "!!str ", "!!binary ", "? ", "|\n", ">-\n", "---\n", "%YAML 1.", '"\\U', "%TAG ! "]
FORM_WORDS = [b"; name*=utf-8''", b"; name*0=", b"; name*", b"\r\nContent-Transfer-Encoding: base64", b"\r\n--edge"]
FORM_WORDS += [b"\r\nContent-Type: message/rfc822", b"\r\nContent-Transfer-Encoding: uue", b"; boundary*=idna''"]


def is_loadable(content_type, body):
    """What is taken must reach the core as it is."""
    with survives((content_type, body), BadRequestError):
        change, note = read_upload(content_type, body)
        msgspec.msgpack.decode(msgspec.msgpack.encode(change), type=LoadModel)
        note.encode()
        return True
    return False


def test_yaml_files():
    flags, read = run_flags(), 0
    for rng in rounds(200):
        text = damaged_text(rng, rng.choice([SECTIONS, yaml.safe_dump(OPTIONS)]), YAML_WORDS)
        with survives(text, StartupError):
            read += bool(ConfigFile("c.yaml", decode_text(text.encode(), "c.yaml"), flags).values)
    assert read > 10


@pytest.mark.parametrize("line_break", ["\x85", "\u2028", "\u2029"])
def test_a_fault_is_placed_after_any_line_break_that_yaml_knows(line_break):
    with pytest.raises(StartupError, match="line 4"):
        ConfigFile("c.yaml", f"model{line_break * 3}a: b", run_flags())


def test_uploaded_options():
    names, taken = [flag.field for flag in run_flags()], 0
    assert is_loadable("", json.dumps(OPTIONS).encode())
    for rng in rounds(120):
        options = damaged_tree(rng, OPTIONS, VALUES + UNUSUAL, names) | {
            rng.choice(names): rng.choice(VALUES + UNUSUAL)
        }
        taken += is_loadable("application/json", json.dumps(options).encode())
    assert taken > 3


def test_uploaded_forms():
    fields, taken = {"config_file": ("c.yaml", b"model: ./a\n"), "request": '{"seed": 1}'}, 0
    form, content_type = encode_multipart_formdata(fields, "edge")
    words = [word.decode() for word in FORM_WORDS]
    for rng in rounds(150):
        body = damaged_text(rng, form.decode(), words).encode() if rng.random() < 0.7 else damaged_bytes(rng, form)
        label = damaged_text(rng, content_type, words) if rng.random() < 0.2 else content_type
        taken += is_loadable(label.encode().decode("latin-1"), body)
    assert taken > 10


@pytest.mark.parametrize("parameters", [b"name*=a; name*0=b", b'name="' + b";" * 10**6], ids=["mixed", "endless"])
def test_parameters_that_the_library_cannot_take(parameters):
    form = b"--e\r\nContent-Disposition: form-data; %b\r\n\r\nmodel: a\r\n--e--\r\n"
    assert is_loadable("multipart/form-data; boundary=e", form % b'name="request"')
    assert not is_loadable("multipart/form-data; boundary=e", form % parameters)


def test_sizes():
    for rng in rounds(500):
        text = damaged_text(rng, rng.choice(["8GiB", " 1.5 mb", ".5T", "1048576"]), ["K", "\u212a", "i", "B", "e9"])
        with survives(text, StartupError):
            assert parse_size(text, "--size") > 0
