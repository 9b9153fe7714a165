"""One server from a YAML file: behind TLS and a root path, with its model, tokenizer and template from afar."""

import http.client
import json
import os
import re
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.support.mock_hub import downloads, mock_hub, modelscope_variables
from tests.support.own_tokenizer import write_own_tokenizer
from tests.support.server import Server, write_certificate

TEMPLATE = """{% if messages[0].content == "run" %}{{ messages[0].role * 10 ** 10 }}{% endif %}
{{ messages[0].content }}c"""
CONFIG = """\
basic_args:
  - model: me/tiny
  - revision: 1.10
  - served_model_name: no
  - download_dir: ~/downloads
  - enable_prefix_caching: false
  - max_seq_len_to_capture: 8192
  - max_model_len: 64
api_args:
  - api_keys: 0123
  - admin_key: boss
  - chat_template: HUB/me/templates/resolve/main/t.jinja
  - root_path: /api/
  - allowed_origins: ["https://ours.example"]
  - allowed_methods: [POST]
  - allow_credentials: true
  - ssl_certfile: ~/server.crt
  - ssl_keyfile: ~/server.key
  - ssl_ca_certs: ~/client.crt
  - ssl_cert_reqs: 2
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def hub(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    shutil.copytree(tiny, root / "me/tiny@1.10")
    (root / "me/tiny@1.10/pytorch_model.bin").write_text("clutter")
    for name in ("tiny", "templates"):
        (root / "me" / name).mkdir()
    (root / "me/templates/t.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    write_own_tokenizer(root / "me/letters")
    with mock_hub(root) as server:
        yield server


@pytest.fixture(scope="module")
def server(hub, home, tmp_path_factory):
    for name in ("server", "client"):
        write_certificate(home, name)
    (home / "c.yaml").write_text(CONFIG.replace("HUB", hub.url), "utf-16", newline="\r\n")
    variables = {"HOME": str(home), "HF_HOME": str(home / "hf"), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    variables["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # Built kernels.
    with Server("yaml", "~/c.yaml", "--max-model-len", "1K", **variables) as server:
        yield server


@pytest.fixture
def send(server, home):
    def send(method, path, body=None, headers=None, identity="client"):
        context = ssl.create_default_context(cafile=home / "server.crt")
        if identity:
            context.load_cert_chain(home / f"{identity}.crt", home / f"{identity}.key")
        connection = http.client.HTTPSConnection(urlsplit(server.url).netloc, context=context, timeout=60)
        try:
            connection.request(method, path, body and json.dumps(body), headers or {"x-api-key": "0123"})
            reply = connection.getresponse()
            text = reply.read()
        finally:
            connection.close()
        return reply.status, reply.headers, json.loads(text) if text.startswith(b"{") else text

    return send


def test_the_file_decides_unless_a_flag_does(server, send, hub, home):
    (card,) = send("GET", "/v1/models")[2]["data"]
    assert (card["id"], card["max_model_len"], server.url[:6]) == ("no", 1024, "https:")
    assert server.log.count("Ignoring --max-seq-len-to-capture") == 1 and "boss" not in server.log
    small = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert downloads(hub, "me/tiny") == sorted([*small, "model.safetensors"])
    assert [path.relative_to(home).parts[0] for path in home.rglob("model.safetensors")] == ["downloads"]


def test_without_the_prefix_cache_nothing_is_reused(send):
    for _ in range(2):
        usage = send("POST", "/v1/completions", {"prompt": "a" * 100, "max_tokens": 1})[2]["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0


def test_without_the_prefix_cache_beams_still_share_their_prompt(send):
    body = {"prompt": "a" * 800, "use_beam_search": True, "n": 8, "max_tokens": 16, "ignore_eos": True}
    held = []
    with ThreadPoolExecutor() as pool:
        search = pool.submit(send, "POST", "/v1/completions", body)
        while not search.done():
            metrics = send("GET", "/metrics")[2].decode()
            pages, size = (
                int(re.search(f'{label}="(\\d+)"', metrics)[1]) for label in ("num_gpu_blocks", "block_size")
            )
            held.append(pages * size * float(re.search(r"kv_cache_usage_perc\{.*\} (.*)", metrics)[1]))
    assert search.result()[0] == 200 and max(held) < 1600


def test_the_template_from_the_url_serves_and_is_stopped(send):
    def chat(route, content):
        return send("POST", route, {"messages": [{"role": "user", "content": content}]})

    status, _, reply = chat("/v1/chat/completions", "run")
    assert status == 400 and "MiB of memory" in reply["error"]["message"]
    assert chat("/v1/tokenize", "ab")[2]["tokens"] == send("POST", "/v1/tokenize", {"prompt": "abc"})[2]["tokens"]


@pytest.mark.parametrize("identity", [None, "server"])
def test_a_client_needs_a_certificate_from_the_authority(send, identity):
    with pytest.raises(OSError):
        send("GET", "/health", identity=identity)


@pytest.mark.parametrize("prefix", ["", "/api"])
def test_the_root_path_may_be_stripped_or_not(send, prefix):
    for path in ("/v1/models", "/api/v1/model"):
        statuses = [send("GET", prefix + path, headers={"x-api-key": key})[0] for key in ("0123", "boss", "123")]
        assert statuses == [200, 200, 401]
    assert send("GET", prefix + "/health", headers={"x-api-key": ""})[0] == 200


@pytest.mark.parametrize("prefix", ["", "/api"])
def test_an_admin_route_needs_the_admin_key(send, prefix):
    body = {"lora_name": "a", "lora_path": "/no/such"}
    ours, boss = (send("POST", f"{prefix}/v1/load_lora_adapter", body, {"x-api-key": key}) for key in ("0123", "boss"))
    assert (ours[0], boss[0]) == (401, 400) and "--enable-lora" in boss[2]["message"]


def test_the_bare_root_path_leads_to_the_page(send):
    for query in ("", "?a=%20"):
        status, headers, _ = send("GET", f"/api{query}", headers={"x-api-key": ""})
        assert (status, headers["location"]) == (307, f"/api/{query}")
    assert send("GET", "/api/", headers={"x-api-key": ""})[0] == 200


def test_browsers_are_answered_by_origin_and_method(send):
    def ask(origin, method):
        asking = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": "authorization"}
        return send("OPTIONS", "/v1/completions", headers={"Origin": origin, **asking})

    status, headers, _ = ask("https://ours.example", "POST")
    assert (status, headers["access-control-allow-credentials"]) == (200, "true")
    assert ask("https://theirs.example", "POST")[0] == ask("https://ours.example", "DELETE")[0] == 400
    status, headers, _ = send("GET", "/v1/models", headers={"Origin": "https://ours.example"})
    assert (status, headers["access-control-allow-origin"]) == (401, "https://ours.example")


@pytest.mark.slow
def test_a_model_and_a_tokenizers_code_from_modelscope(hub, tmp_path):
    variables = modelscope_variables(hub, tmp_path) | {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url}
    words = ["me/tiny", "--revision", "1.10", "--tokenizer", "me/letters", "--trust-remote-code"]
    with Server("run", *words, VLLM_USE_MODELSCOPE="True", **variables) as server:
        assert server.send("/v1/tokenize", {"prompt": "Cab"})[2]["tokens"] == [5, 3, 4]
        assert server.complete("Cab", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        status, _, reply = server.send("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]})
        assert status == 400 and "no chat template: start the server with --chat-template" in reply["error"]["message"]
    assert downloads(hub, "scope/me/letters") == ["letters.py", "letters.vocab", "tokenizer_config.json"]
    assert downloads(hub, "scope/me/tiny") == ["config.json", "generation_config.json", "model.safetensors"]
