"""What is fetched from a hub or a URL, going by the requests that a mock of it gets."""

import contextlib
import json
import shutil
import sys
import time

import modelscope_hub
import pytest
import torch
from tokenizers import Tokenizer

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint import given_template as templates
from tests.support.adapters import write_lora
from tests.support.gguf_files import write_gguf
from tests.support.loaded import load, open_loader, same_weights, weights_of
from tests.support.mock_hub import Handler, downloads, mock_hub, modelscope_variables, use_hub
from tests.support.models import edit_json, write_tiny_model
from tests.support.own_tokenizer import PYTHON_ONLY, write_own_tokenizer
from tests.workers.test_adapter_files import Reader

TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
SMALL = ["config.json", "generation_config.json", *TOKENIZER]
CLUTTER = """README.md consolidated.safetensors consolidated.00.pt original/model.safetensors original/config.json
    original/tokenizer.model onnx/tokenizer.json checkpoint-9/pytorch_model.bin training_args.bin optimizer.pt
    adapter_model.safetensors tokenizer.model modeling_mine.py m-Q8_0.gguf"""
TEMPLATE = "{{ messages }}\né"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PAGES = {
    "/t.jinja": b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode(),
    "/tokenizer_config.json": json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}).encode(),
    "/me/repo/blob/main/t.jinja": b"\n\n<!DOCTYPE html>\n<html>{{ messages }}",
    "/long": b"{{ 1 }}" * 2**18,
    "/words": b"Not Found",
    "/error.json": b'{"error": {"code": "{{ 1 }}"}}',
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Every model in it has the same weights."""
    root = tmp_path_factory.mktemp("hub")
    model = write_tiny_model(whole := root / "me/whole")
    for name in CLUTTER.split():
        (whole / name).parent.mkdir(exist_ok=True)
        (whole / name).write_text("clutter")
    torch.save(model.state_dict(), whole / "pytorch_model.bin")
    for name in ("renamed", "pickled", "sharded"):
        shutil.copytree(whole, root / "me" / name, ignore=lambda at, _: ["model.safetensors"] * (at == str(whole)))
    shutil.copy(whole / "model.safetensors", root / "me/renamed/mine.safetensors")
    (root / "me/pickled/pytorch_model.bin").rename(root / "me/pickled/mine.bin")
    model.save_pretrained(root / "me/sharded", max_shard_size="300KB")
    edit_json(shutil.copytree(whole, root / "me/whole@v2") / "tokenizer_config.json", chat_template="{{ 'v2' }}")
    (tool_template := shutil.copytree(whole, root / "me/tools") / TOOL_TEMPLATE).parent.mkdir()
    tool_template.write_text("{{ tools }}")
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf"):
        write_gguf(root / "me/gguf" / name, model)
    write_lora(root / "me/lora", model)
    for name in ("adapter_model.bin", "optimizer.pt", "checkpoint-9/adapter_model.safetensors"):
        (clutter := root / "me/lora" / name).parent.mkdir(exist_ok=True)
        clutter.write_text("clutter")
    (root / "me/lora/chat_template.jinja").write_text(TEMPLATE)
    write_own_tokenizer(root / "me/code")
    write_own_tokenizer(root / "me/python", PYTHON_ONLY)
    return root


@pytest.fixture(params=[False, True], ids=["huggingface", "modelscope"])
def hub(request, root, tmp_path, monkeypatch):
    """Its `options` make a loader use it."""
    with mock_hub(root) as server:
        use_hub(server, tmp_path / "cache", monkeypatch)
        for name, value in modelscope_variables(server, tmp_path / "scope").items():
            monkeypatch.setenv(name, value)
        modelscope_hub.set_default_config(modelscope_hub.HubConfig())
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.setattr(sys, "path", list(sys.path))
        server.options = {"use_modelscope": request.param, "device": "cpu"}
        yield server
        assert all(path.startswith("/scope/") == request.param for _, path in server.requests)


SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.mark.parametrize(
    ("name", "options", "files"),
    [
        ("whole", {}, [*SMALL, "model.safetensors"]),
        ("whole", {"ignore_patterns": ("*.safetensors",)}, [*SMALL, "pytorch_model.bin"]),
        ("whole", {"load_format": "pt"}, [*SMALL, "pytorch_model.bin"]),
        ("renamed", {}, [*SMALL, "mine.safetensors"]),
        ("pickled", {"ignore_patterns": ("*.gguf",)}, [*SMALL, "mine.bin"]),
        ("sharded", {}, [*SMALL, "model.safetensors.index.json", *SHARDS]),
        ("sharded", {"ignore_patterns": ("model-*",)}, [*SMALL, "model.safetensors.index.json", "pytorch_model.bin"]),
        ("gguf:Q8_0", {}, ["m-Q8_0.gguf"]),
        ("gguf", {"ignore_patterns": ("*Q8*",)}, ["m-Q4_K_M.gguf"]),
    ],
)
def test_only_the_needed_files_are_downloaded(root, hub, name, options, files):
    filled = load(f"me/{name}", **options, **hub.options)[1]
    assert same_weights(weights_of(filled), weights_of(load(root / "me/whole", device="cpu")[1]))
    assert downloads(hub) == sorted(files)


def test_ignoring_all_weights_is_explained(root):
    with pytest.raises(StartupError, match="file that --ignore-patterns leaves"):
        load(root / "me/whole", ignore_patterns=("*model*",))


def test_another_tokenizer_brings_only_its_own_files(root, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    load(root / "me/whole", tokenizer="me/sharded", revision="not-its", download_dir="~/mine", **hub.options)
    assert downloads(hub) == TOKENIZER
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("tokenizer.json")] == ["mine"]


def test_the_template_for_tools_is_fetched_from_its_subfolder(hub):
    assert open_loader("me/tools", **hub.options).text().tokenizer.tool_template == "{{ tools }}"
    assert [name for name in downloads(hub) if "/" in name] == [TOOL_TEMPLATE]


def test_an_adapter_brings_only_its_own_files_and_is_then_found_offline(root, hub, monkeypatch):
    reader = Reader(root / "me/whole", speaks=True, revision="not-its", **hub.options)
    assert (description := reader.describe("me/lora")).text.tokenizer.chat_template == TEMPLATE
    assert downloads(hub) == ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"]
    with pytest.raises(StartupError, match="neither a folder nor a model"):
        reader.describe("me/absent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(Handler, "answer_as_modelscope", lambda self, *_: self.answer(400, b"{}", {}))
    assert reader.describe("me/lora") == description


def test_revisions(hub):
    def is_v2(**options):
        return "v2" in open_loader("me/whole", **options, **hub.options).text().tokenizer.chat_template

    assert is_v2(revision="v2") and is_v2(tokenizer_revision="v2") and is_v2(revision="v2", tokenizer="me/whole")
    assert not is_v2() and not is_v2(revision="v2", tokenizer_revision="main")
    with pytest.raises(StartupError, match="revision 'v3'"):
        is_v2(revision="v3")


def test_a_tokenizers_code_runs_only_if_trusted(root, hub):
    def tokenizer(name, **options):
        return open_loader(root / "me/whole", tokenizer=name, **options, **hub.options).text().tokenizer

    with pytest.raises(StartupError, match="allow it with --trust-remote-code"):
        tokenizer("me/code")
    assert downloads(hub) == ["tokenizer_config.json"]
    assert Tokenizer.from_buffer(tokenizer("me/code", trust_remote_code=True).definition).encode("Cab").ids == [5, 3, 4]
    assert downloads(hub) == ["letters.py", "letters.vocab", "tokenizer_config.json"]
    with pytest.raises(StartupError, match="try --tokenizer: LetterTokenizer splits text in Python"):
        tokenizer("me/python", trust_remote_code=True)


@pytest.mark.parametrize("hub", [True], indirect=True)
def test_without_modelscope_its_cache_serves_and_without_its_client_nothing(hub, monkeypatch, caplog):
    load("me/whole", **hub.options)
    monkeypatch.setattr(Handler, "answer_as_modelscope", lambda self, *_: self.answer(400, b"{}", {}))
    load("me/whole", **hub.options)
    assert "only those in the cache" in caplog.text
    with pytest.raises(StartupError, match="ModelScope did not list it"):
        load("me/renamed", **hub.options)
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(StartupError, match=r"pip install 'cypris\[modelscope\]'"):
        load("me/whole", **hub.options)


class Pages(Handler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        if path == "/moved":
            return self.answer(302, b"", {"Location": "/t.jinja"})
        if path == "/cut":
            return self.answer(200, b"{{ 1 }} and more", {})[:7]
        with contextlib.suppress(ConnectionError):
            for _ in range(20 * (path == "/drip")):
                self.wfile.write(b"H")
                time.sleep(0.05)
        return self.answer(200 if path in PAGES else 404, PAGES.get(path, b""), {})


@pytest.fixture(scope="module")
def site():
    with mock_hub(None, Pages) as server:
        yield server.url


@pytest.mark.parametrize("path", ["/t.jinja", "/moved", "/tokenizer_config.json"])
def test_a_template_from_a_url_or_a_file(site, path, tmp_path):
    (tmp_path / "t").write_bytes(PAGES.get(path, PAGES["/t.jinja"]))
    assert templates.given_template(site + path) == templates.given_template(str(tmp_path / "t")) == TEMPLATE


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/me/repo/blob/main/t.jinja", "a web page, not a chat template: put /raw/ in place of /blob/"),
        ("/long", "larger than the limit of 1048576 bytes"),
        ("/words", "holds no Jinja"),
        ("/error.json", "JSON without a chat_template"),
        ("/none", "cannot download --chat-template .*404"),
        ("/cut", "cut short"),
        ("/a b", "cannot download"),
        ("/drip", "took more than 0.5 s"),
    ],
)
def test_a_url_without_a_template_is_named_without_its_token(site, path, cause, monkeypatch):
    if path == "/drip":
        monkeypatch.setattr(templates, "MOST_SECONDS", 0.5)
    with pytest.raises(StartupError, match=cause) as refusal:
        templates.given_template(f"{site}{path}?token=hush")
    assert "hush" not in str(refusal.value)
