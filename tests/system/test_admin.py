"""The admin routes, on two frontends of one engine. `one` also has an API key and a root path."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers
from urllib3 import encode_multipart_formdata

from tests.support.adapters import ADDED_TOKENS, greedy_tokens, write_lora, write_lora_with_tokens, write_soft_prompt
from tests.support.models import VOCAB, edit_json, write_tiny_model
from tests.support.server import ENDLESS, Server, Service, eventually

ADMIN = {"authorization": "Bearer boss"}
PROMPT = list(range(20, 70))  # Three pages, which the prefix cache keeps.
COUNT = 8
ROUTES = [
    ("POST", "/v1/lora/load"),
    ("DELETE", "/v1/lora/unload"),
    ("POST", "/v1/soft_prompt/load"),
    ("DELETE", "/v1/soft_prompt/unload"),
    ("POST", "/v1/model/load"),
    ("DELETE", "/v1/model/unload"),
    ("POST", "/v1/load_lora_adapter"),
    ("POST", "/v1/unload_lora_adapter"),
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("a")


@pytest.fixture(scope="module")
def answers(tiny, shelf):
    """Writes the adapters. By folder, peft's greedy answer to PROMPT."""
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    models = {f"l{seed}": write_lora(shelf / f"l{seed}", base, seed) for seed in range(4)}
    models |= {"tiny": base, "soft": write_soft_prompt(shelf / "soft", base)}
    answers = {name: greedy_tokens(model, PROMPT, COUNT) for name, model in models.items()}
    assert len(set(map(tuple, answers.values()))) == len(answers)
    return answers


@pytest.fixture(scope="module")
def services(tiny, shelf, answers):
    link = ("--engine", f"ipc://{shelf}/e")
    flags = ("--lora-modules", f"first={shelf}/l0", "--max-loras", 2, "--enable-prompt-adapter")
    frontend = ("frontend", *link, "--admin-key", "boss")
    with (
        Service("engine", tiny, *link, "--served-model-name", "tiny", *flags) as engine,
        Server(*frontend, "--api-key", "none", "--root-path", "/llm") as one,
        Server(*frontend) as two,
    ):
        yield one, two, engine
        assert "Traceback" not in one.log + two.log + engine.log


@pytest.fixture
def pair(services):
    """Afterwards, what the test loaded is unloaded."""
    yield services[:2]
    for name in set(names(services[0])) - {"tiny", "first"}:
        for route in ("lora", "soft_prompt"):
            admin(services[0], f"{route}/unload?{route}_name={name}", method="DELETE")


def admin(server, path, body=None, method=None, headers=None):
    status, _, reply = server.send(f"/v1/{path}", body, ADMIN | (headers or {}), method)
    return status, reply


def load(server, name, path, **fields):
    return admin(server, "load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields})


def names(server):
    return [card.id for card in server.client.models.list()]


def complete(server, model, **fields):
    fields = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True} | fields
    stream = fields.pop("stream", False)
    return server.client.completions.create(model=model, prompt=PROMPT, logprobs=0, stream=stream, extra_body=fields)


def tokens_of(reply):
    return [int(token.removeprefix("token_id:")) for token in reply.choices[0].logprobs.tokens]


def answer(server, model):
    return tokens_of(complete(server, model))


def test_only_the_admin_key_opens_the_routes(pair, shelf):
    one, two = pair
    for method, path in ROUTES:
        for headers in ({}, {"authorization": "Bearer none"}, {"x-api-key": "bos"}, {"authorization": "Bearer "}):
            for server, spelling in ((one, path), (one, f"/llm{path}"), (two, path)):
                assert server.send(spelling, b"{}", headers, method)[0] == 401
    for spelling in ("/v1/model/unload/", "/v1//model/unload", "/v1/model/%75nload", "/health/../v1/model/unload"):
        for server in pair:
            assert server.send(spelling, None, {"x-api-key": "none"}, "DELETE")[0] in (307, 401, 404)
    assert one.send("/llm/v1/lora/unload?lora_name=x", None, {"x-api-key": "boss"}, "DELETE")[0] == 404
    with Server("frontend", "--engine", f"ipc://{shelf}/e") as keyless:
        for method, path in ROUTES:
            status, _, reply = keyless.send(path, b"{}", ADMIN, method)
            assert status == 403 and "--admin-key" in reply["error"]["message"]
        assert names(keyless) == names(one) == ["tiny", "first"]


@pytest.mark.parametrize(("route", "field", "folder"), [("lora", "path", "l1"), ("soft_prompt", "local_path", "soft")])
def test_aphrodites_routes_change_all_frontends(pair, shelf, answers, route, field, folder):
    one, two = pair
    assert admin(one, f"{route}/load", {"name": "é a/b", field: str(shelf / folder)}) == (200, {"status": "success"})
    assert names(two) == ["tiny", "first", "é a/b"]
    assert [answer(two, name) for name in names(two)] == [answers[each] for each in ("tiny", "l0", folder)]
    unload = f"{route}/unload?{route}_name=%C3%A9+a/b"
    assert admin(two, unload, method="DELETE") == (200, {"status": "success"})
    with pytest.raises(openai.NotFoundError):
        answer(one, "é a/b")
    status, reply = admin(one, unload, method="DELETE")
    assert (status, reply["status"], reply["message"]) == (404, "error", reply["error"]["message"])


def test_a_replaced_adapter_reuses_none_of_its_pages(pair, tiny, shelf, answers):
    """Through vLLM's routes, and from one folder whose files change, as in training."""
    one, two = pair
    folder = shutil.copytree(shelf / "l1", shelf / "latest")
    assert load(one, "policy", folder) == (200, "Success: LoRA adapter 'policy' added successfully.")
    assert answer(two, "policy") == answers["l1"]
    assert complete(two, "policy").usage.prompt_tokens_details.cached_tokens == 48
    expected = greedy_tokens(write_lora(folder, tiny, seed=9), PROMPT, COUNT)
    assert load(one, "policy", folder)[0] == 400 and answer(two, "policy") == answers["l1"]
    assert load(one, "policy", folder, load_inplace=True)[0] == 200
    reply = complete(two, "policy")
    assert reply.usage.prompt_tokens_details.cached_tokens == 0 and tokens_of(reply) == expected != answers["l1"]
    unload = ("unload_lora_adapter", {"lora_name": "policy"})
    assert admin(two, *unload) == (200, "Success: LoRA adapter 'policy' removed successfully.")
    assert admin(one, *unload)[0] == 404


def test_more_adapters_than_slots(pair, shelf, answers):
    wanted = ["l1", "l2", "l3"]
    with ThreadPoolExecutor(10) as threads:
        assert {status for status, _ in threads.map(lambda name: load(pair[0], name, shelf / name), wanted)} == {200}
        asked = [*wanted, "tiny", "first"] * 2
        replies = list(threads.map(answer, pair * 5, asked))
    assert replies == [answers["l0" if name == "first" else name] for name in asked]


def test_a_stream_goes_on_while_its_adapter_is_replaced_and_unloaded(pair, shelf):
    one, two = pair
    assert load(one, "live", shelf / "l1")[0] == 200
    undisturbed = tokens_of(complete(two, "live", max_tokens=200))
    with complete(two, "live", stream=True, **ENDLESS) as stream:
        tokens = tokens_of(next(stream))
        assert load(one, "live", shelf / "l2", load_inplace=True)[0] == 200
        assert len(answer(one, "live")) == COUNT
        assert admin(one, "unload_lora_adapter", {"lora_name": "live"})[0] == 200
        generated = two.metric("generation_tokens_total")
        eventually(lambda: two.metric("generation_tokens_total") > generated)
        while len(tokens) < 200:
            tokens += tokens_of(next(stream))
    assert tokens == undisturbed


def test_an_adapters_tokenizer_reaches_the_other_frontend(pair, tiny, shelf):
    one, two = pair
    write_lora_with_tokens(shelf / "tokens", tiny)
    assert load(one, "tokens", shelf / "tokens")[0] == 200
    body = {"prompt": ADDED_TOKENS[2], "add_special_tokens": False}
    assert two.send("/tokenize", body | {"model": "tokens"})[2]["tokens"] == [VOCAB + 2]
    assert two.send("/tokenize", body)[2]["count"] > 1


def test_bad_adapters_are_refused_and_harm_nothing(pair, tiny, shelf, answers):
    one, two = pair
    for name in ("cut", "dora"):
        shutil.copytree(shelf / "l1", shelf / name)
    (weights := shelf / "cut/adapter_model.safetensors").write_bytes(weights.read_bytes()[:-100])
    edit_json(shelf / "dora/adapter_config.json", use_dora=True)
    write_lora(shelf / "wide", tiny, r=32)
    causes = {"none": "none", "cut": "adapter_model", "dora": "use_dora", "wide": "--max-lora-rank", "soft": "PROMPT"}
    for folder, cause in causes.items():
        for name in ("new", "first"):
            status, reply = load(one, name, shelf / folder, load_inplace=True)
            assert status == 400 and cause in reply["error"]["message"], reply
    for name, path in [("tiny", "l1"), ("a\nb", "l1"), ("", "l1"), ("x" * 257, "l1"), ("new", "l1\0"), ("new", tiny)]:
        assert load(one, name, shelf / path, load_inplace=True)[0] == 400
    for body in (b"", b"[]", {"name": "new"}, {"name": 1, "path": "/x"}):
        assert admin(one, "lora/load", body)[0] == 400
    assert admin(one, "lora/unload", method="DELETE")[0] == 400
    assert admin(one, "soft_prompt/unload?soft_prompt_name=first", method="DELETE")[0] in (400, 404)
    assert names(two) == ["tiny", "first"] and answer(two, "first") == answers["l0"]


def test_another_model_comes_behind_the_same_frontends(services, shelf):
    """It runs last, since the first model does not come back."""
    one, two, _ = services
    frontends = [server.running("cypris.http") for server in (one, two)]
    other = write_tiny_model(shelf / "other", "qwen3", head_dim=16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(shelf / "other")
    edit_json(shelf / "other/tokenizer.json", normalizer={"type": "Lowercase"})
    text = f"model: {shelf}/other\nserved_model_name: other\nmax_model_len: 100\ncpu_kvcache_space: 0.1\nport: 1"
    body, content_type = encode_multipart_formdata({"config_file": ("config.yaml", text)})
    upload = ("model/load", body, None, {"content-type": content_type})
    assert admin(one, *upload)[0] == 400

    with complete(two, "first", stream=True, **ENDLESS) as stream:
        next(stream)
        assert admin(one, "model/unload", method="DELETE")[1]["status"] == "success"
        with pytest.raises(openai.APIError, match="unloaded"):
            list(stream)
    assert not services[2].running("cypris_workers")
    assert names(two) == [] and [two.send(path)[0] for path in ("/health", "/version", "/metrics")] == [503, 200, 200]
    assert two.send("/v1/completions", {"prompt": "a"})[0] == 503
    assert admin(two, "model/unload", method="DELETE")[0] == load(two, "new", shelf / "l1")[0] == 400

    for options, cause in [({"trust_remote_code": True}, "--trust-remote-code"), ({}, "config.json")]:
        status, reply = admin(two, "model/load", {"model": str(shelf / "l1"), **options})
        assert status == 400 and cause in reply["message"], reply
    status, reply = admin(one, *upload)
    assert status == 200 and "Ignored port" in reply["message"], reply

    assert names(two) == ["other"]
    assert answer(two, "other") == answer(one, "other") == greedy_tokens(other, PROMPT, COUNT)
    tokenized = two.send("/tokenize", {"prompt": "ABC", "add_special_tokens": False})[2]
    assert (tokenized["tokens"], tokenized["max_model_len"]) == (tokenizer.encode("abc", add_special_tokens=False), 100)
    assert "--enable-lora" in load(two, "new", shelf / "l1")[1]["message"]
    assert frontends == [server.running("cypris.http") for server in (one, two)] and all(frontends)
