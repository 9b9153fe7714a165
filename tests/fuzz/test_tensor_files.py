"""A damaged file of tensors is read, or refused with a reason."""

import json

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf import Gguf
from cypris_workers.checkpoint.gguf.header import Metadata, parse_header, read_header
from cypris_workers.checkpoint.stored import map_tensor
from cypris_workers.checkpoint.tensor_files import list_tensors
from tests.fuzz.mutation import UNUSUAL, VALUES, damaged_bytes, damaged_text, damaged_tree, rounds, survives
from tests.fuzz.opening import opens
from tests.support.gguf_files import write_gguf
from tests.support.models import write_tiny_model

TENSORS = {"a": torch.ones(2, 3), "b": torch.zeros(0, 4, dtype=torch.int8), "c": torch.tensor(1.0).bfloat16()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return folder, write_tiny_model(folder)


def reads(path, contents):
    path.write_bytes(contents)
    with survives(contents, StartupError):
        assert all(tensor.read().shape == tensor.shape for tensor in list_tensors(path).values())
        return True
    return False


def test_safetensors_headers(tmp_path):
    file, read = save(TENSORS, {"format": "pt"}), 0
    end = 8 + int.from_bytes(file[:8], "little")
    for rng in rounds(300):
        text = json.dumps(damaged_tree(rng, json.loads(file[8:end]), VALUES + UNUSUAL))
        header = (damaged_text(rng, text) if rng.random() < 0.2 else text).encode()
        rewritten = len(header).to_bytes(8, "little") + header + file[end:]
        read += reads(tmp_path / "a.safetensors", damaged_bytes(rng, file) if rng.random() < 0.3 else rewritten)
    assert read > 3


@pytest.mark.parametrize(
    "header",
    [b'{"a": {"dtype": "I8", "shape": [0, 9223372036854775808], "data_offsets": [0, 0]}}', b'{"a": ' + b"[" * 10**5],
    ids=["empty and endless", "nested"],
)
def test_headers_that_no_file_has(tmp_path, header):
    assert not reads(tmp_path / "a.safetensors", len(header).to_bytes(8, "little") + header)


@pytest.mark.slow
def test_pickled_tensors(tmp_path):
    torch.save(TENSORS | {"d": TENSORS["a"].T}, path := tmp_path / "a.bin")
    file = path.read_bytes()
    assert sum(reads(path, damaged_bytes(rng, file)) for rng in rounds(150)) > 10


def test_an_archive_that_claims_several_disks(tmp_path):
    torch.save(TENSORS, path := tmp_path / "a.bin")
    assert not reads(path, path.read_bytes().replace(b"PK\x06\x07\x00", b"PK\x06\x07\x02"))


@pytest.mark.slow
def test_gguf_files(base, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", base[1], lambda _: Type.Q8_0)
    file, opened = path.read_bytes(), 0
    end = min(entry.start for entry in parse_header(path, file)[1])
    words = file.index(b"tokenizer.ggml.tokens") + 60, file.index(b"tokenizer.ggml.bos_token_id")
    for rng in rounds(200):
        start, stop = rng.choice([(0, words[0]), words, (words[1], end)])
        path.write_bytes(file[:start] + (part := damaged_bytes(rng, file[start:stop])) + file[stop:])
        with survives((start, part), StartupError):
            opened += opens(path)
    assert opened > 3


@pytest.mark.slow
def test_gguf_metadata(base, tmp_path):
    scaling = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0, "general.sampling.temp": 0.5}
    metadata, entries = read_header(write_gguf(tmp_path / "a.gguf", base[1], metadata=scaling))
    values, opened = [one for one in VALUES if one is not None] + UNUSUAL[2:4], 0
    for rng in rounds(150):
        stated = metadata.values | {"tokenizer.ggml.model": rng.choice(["gpt2", "llama"])}
        damaged = damaged_tree(rng, stated, values)
        with survives({key: value for key, value in damaged.items() if stated.get(key) != value}, StartupError):
            checkpoint = Gguf([(Metadata(metadata.path, damaged), entries)], map_tensor)
            opened += bool(checkpoint.text(ModelConfig(model="a"), checkpoint.config["vocab_size"]))
    assert opened > 10
