"""The ways in which people name a GGUF model: a file, a folder, a part, a tag on the hub."""

import shutil

import pytest
from huggingface_hub import constants

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf import find_gguf
from cypris_workers.checkpoint.gguf.locate import locate
from cypris_workers.checkpoint.repository import Repository
from tests.support.gguf_files import write_gguf
from tests.support.loaded import load, same_weights, weights_of
from tests.support.mock_hub import downloads, mock_hub, use_hub
from tests.support.models import write_tiny_model

PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
SINGLE = ["m-Q4_K_M.gguf", "m.q6_k.gguf", "m-Q6_K_L.gguf", "m-BF16.gguf", "m-f16.gguf", "m[1]-IQ4_XS-imatrix.gguf"]
SIDE_FILES = ["mmproj-m-f16.gguf", "m.imatrix.gguf"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """me/original has safetensors, and me/many has that model as GGUF under several names."""
    root = tmp_path_factory.mktemp("hub")
    model = write_tiny_model(root / "me/original")
    write_gguf(root / "me/many/Q8_0/m-Q8_0.gguf", model, split_max_tensors=8)
    for name in SINGLE + SIDE_FILES:
        write_gguf(root / "me/many" / name, model)
    (root / "me/many/config.json").write_text('{"model_type": "llama"}')
    return root


@pytest.fixture(scope="module")
def is_the_model(root):
    expected = weights_of(load(root / "me/original", device="cpu")[1])
    return lambda name, **options: same_weights(weights_of(load(name, device="cpu", **options)[1]), expected)


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    with mock_hub(root) as server:
        use_hub(server, tmp_path / "cache", monkeypatch)
        yield server


@pytest.mark.parametrize("name", ["model.gguf", "sha256-6a07", "ggml-model-f32.bin", "a:b"])
def test_a_file_of_any_name_and_the_folder_that_holds_it(root, is_the_model, name, tmp_path):
    shutil.copy(root / "me/many" / SINGLE[0], tmp_path / name)
    for other in SIDE_FILES:
        shutil.copy(root / "me/many" / other, tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert is_the_model(tmp_path / name) and is_the_model(tmp_path)


@pytest.mark.parametrize("name", ["Q8_0", *PARTS])
def test_any_part_stands_for_all(root, is_the_model, name):
    assert is_the_model(root / "me/many" / name)


@pytest.mark.parametrize("given", ["", PARTS[2]])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_missing_part_is_named(root, given, lost, tmp_path):
    shutil.copytree(root / "me/many/Q8_0", tmp_path / "Q8_0")
    (tmp_path / PARTS[lost]).unlink()
    with pytest.raises(StartupError, match=f"{PARTS[lost]} is missing: it is part {lost + 1} of the model's 3"):
        load(tmp_path / given)


def test_a_renamed_part_is_not_taken_for_the_model(root, tmp_path):
    with pytest.raises(StartupError, match="is part 1 of 3"):
        load(shutil.copy(root / "me/many" / PARTS[0], tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q6_K", ["m.q6_k.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("IQ4_XS", ["m[1]-IQ4_XS-imatrix.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q8_0", PARTS),
    ],
)
def test_a_tag_picks_its_files_and_only_they_are_downloaded(root, hub, is_the_model, tag, names):
    assert locate(Repository(f"{root}/me/many:{tag}"), preferred=False) == [root / "me/many" / name for name in names]
    assert is_the_model(f"me/many:{tag}")
    assert downloads(hub) == names


@pytest.mark.parametrize(("tag", "cause"), [("", "several GGUF models"), (":Q4_K", "no GGUF model named Q4_K")])
def test_the_choices_are_listed(root, hub, tag, cause):
    for name in (f"{root}/me/many", "me/many"):
        with pytest.raises(StartupError, match=f"{cause}: pick one of Q8_0, BF16, Q4_K_M, Q6_K_L, f16, q6_k, IQ4_XS,"):
            load(name + tag)
    assert downloads(hub) == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("me/none:Q8_0", "me/none is neither a folder nor a model"),
        ("me/original:Q8_0", "me/original has no GGUF model"),
        ("./none.gguf", "the file .*none.gguf does not exist"),
    ],
)
def test_what_is_not_there_is_named(hub, name, cause):
    with pytest.raises(StartupError, match=cause):
        load(name)


def test_offline_the_cache_serves(hub, is_the_model, monkeypatch, caplog):
    assert is_the_model("me/many:Q8_0")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert is_the_model("me/many:q8_0") and not hub.requests
    with pytest.raises(StartupError, match="no GGUF model named Q4_K_M: pick one of Q8_0,"):
        load("me/many:Q4_K_M")
    assert "only those in the cache" in caplog.text


def test_a_cached_ordinary_model_costs_no_request(hub, is_the_model):
    assert is_the_model("me/original")
    hub.requests.clear()
    assert find_gguf(Repository("me/original"), preferred=False) is None
    assert not hub.requests


def test_other_weights_win_unless_gguf_is_asked_for(root, tmp_path):
    write_gguf(tmp_path / "m-F32.gguf", write_tiny_model(tmp_path, "mistral"))
    assert load(tmp_path)[0].architecture == "MistralForCausalLM"
    assert load(tmp_path, load_format="gguf")[0].architecture == "LlamaForCausalLM"
    assert load(f"{tmp_path}:f32")[0].architecture == "LlamaForCausalLM"


def test_a_model_that_is_there_whole_and_in_parts_is_one_model(root, tmp_path):
    shutil.copytree(root / "me/many/Q8_0", tmp_path, dirs_exist_ok=True)
    whole = shutil.copy(root / "me/many" / SINGLE[0], tmp_path / "m-Q8_0.gguf")
    for tag in ("", ":Q8_0", ":m-Q8_0-00002-of-00003.gguf"):
        assert locate(Repository(f"{tmp_path}{tag}"), preferred=False) == [whole]


@pytest.mark.parametrize("others", [["model.bin"], ["imatrix.bin", "m.ggmlv3.q4_0.bin", "config.json"]])
def test_stray_bin_files_do_not_hide_it(root, is_the_model, others, tmp_path):
    shutil.copy(root / "me/many" / SINGLE[0], tmp_path)
    for name in others:
        (tmp_path / name).write_text("{}")
    assert is_the_model(tmp_path)
