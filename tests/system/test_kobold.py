"""The Kobold API, on two frontends of one engine. The model's text is noise, and rich in split characters."""

import json
import re
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, processors

from tests.support.models import VOCAB
from tests.support.server import eventually, two_frontends

BOS, EOS = 0, 1
CONTEXT = 30000
OURS, THEIRS = {"x-api-key": "ours"}, {"authorization": "Bearer theirs"}
SEEDED = {"prompt": "Once upon a time", "max_length": 24, "sampler_seed": 3, "bypass_eos": True}
ENDLESS = SEEDED | {"max_length": CONTEXT - 100}

# What each sends at its defaults, when the server says that it is KoboldCpp 1.63.
LITE = json.loads("""{
    "n": 1, "max_context_length": 6144, "max_length": 768, "rep_pen": 1.05, "temperature": 0.75, "top_p": 0.92,
    "top_k": 100, "top_a": 0, "typical": 1, "tfs": 1, "rep_pen_range": 360, "rep_pen_slope": 0.7,
    "sampler_order": [6, 0, 1, 3, 4, 2, 5], "memory": "", "trim_stop": true, "genkey": "KCPP1234", "min_p": 0,
    "dynatemp_range": 0, "dynatemp_exponent": 1, "smoothing_factor": 0, "smoothing_curve": 1, "nsigma": 0,
    "banned_tokens": [], "render_special": false, "logprobs": false, "presence_penalty": 0, "logit_bias": {},
    "stop_sequence": ["### Instruction:", "### Response:"], "use_default_badwordsids": false, "bypass_eos": false
}""")
TAVERN = json.loads(r"""{
    "use_story": false, "use_memory": false, "use_authors_note": false, "use_world_info": false,
    "max_context_length": 2048, "max_length": 80, "rep_pen": 1, "rep_pen_range": 0, "rep_pen_slope": 0.9,
    "temperature": 1, "tfs": 1, "top_a": 1, "top_k": 0, "top_p": 1, "min_p": 0, "typical": 1,
    "sampler_order": [0, 1, 2, 3, 4, 5, 6], "singleline": false, "use_default_badwordsids": false, "mirostat": 0,
    "mirostat_eta": 0.1, "mirostat_tau": 5, "grammar": "", "stop_sequence": ["\nUser:"]
}""")
LOWEST = dict.fromkeys(["temperature", "top_p", "typical", "tfs", "top_a", "mirostat_tau", "mirostat_eta"], 0)
HIGHEST = {"temperature": 4, "top_k": 200, "min_p": 1, "rep_pen": 3, "rep_pen_range": 4096, "rep_pen_slope": 10}


@pytest.fixture(scope="module")
def frontends(tiny, tmp_path_factory):
    model = shutil.copytree(tiny, tmp_path_factory.mktemp("kobold") / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(model / "tokenizer.json"))
    with two_frontends(model, model.parent, "--max-model-len", CONTEXT) as both:
        yield both


@pytest.fixture
def server(frontends):
    return frontends[0]


def call(server, path, body=None, headers=OURS, method=None):
    status, _, reply = server.send(path, body, headers, method)
    assert status == 200, reply
    return reply


def generate(server, **fields):
    return call(server, "/api/v1/generate", SEEDED | fields)["results"][0]["text"]


def complete(server, **fields):
    body = {"prompt": SEEDED["prompt"], "max_tokens": 24, "seed": 3, "ignore_eos": True}
    return call(server, "/v1/completions", body | fields)["choices"][0]["text"]


def check(server, genkey, headers=OURS):
    return call(server, "/api/extra/generate/check", {"genkey": genkey}, headers)["results"][0]["text"]


def ids(server, text):
    return call(server, "/api/extra/tokencount", {"prompt": text, "special": False})["ids"]


def open_stream(server, body):
    request = urllib.request.Request(f"{server.url}/api/extra/generate/stream", json.dumps(body).encode(), OURS)
    return urllib.request.urlopen(request, timeout=60)


def events(stream):
    *blocks, rest = stream.read().decode().lstrip("\n").split("\n\n")  # It may have been pinged while it waited.
    assert rest == ""
    return [json.loads(re.fullmatch(r"event: message\ndata: (.*)", block)[1]) for block in blocks]


def test_what_clients_ask_on_connecting(server):
    for version in ("/api/v1", "/api/latest"):
        assert call(server, f"{version}/model") == {"result": "aphrodite/tiny"}
        assert call(server, f"{version}/info/version") == {"result": "1.2.4"}
        assert call(server, f"{version}/config/max_context_length") == {"value": CONTEXT}
        assert call(server, f"{version}/config/max_length") == {"value": CONTEXT // 2}
        assert call(server, f"{version}/config/soft_prompts_list") == {"values": []}
        assert call(server, f"{version}/config/soft_prompt") == {"value": ""}
        assert call(server, f"{version}/config/soft_prompt", {"value": ""}, method="PUT") == {}
        assert server.send(f"{version}/config/soft_prompt", {"value": "a.zip"}, OURS, "PUT")[0] == 400
        assert call(server, f"{version}/generate", SEEDED)["results"][0]["finish_reason"] == "length"
    assert call(server, "/api/extra/version") == {"result": "KoboldCpp", "version": "1.63"}
    assert call(server, "/api/extra/true_max_context_length") == {"value": CONTEXT}
    assert call(server, "/api/extra/preloadstory") == {}
    tokens = call(server, "/v1/tokenize", {"prompt": "né"})["tokens"]
    assert call(server, "/api/extra/tokencount", {"prompt": "né"}) == {"value": 4, "ids": tokens}
    assert call(server, "/.well-known/serviceinfo", headers={})["api"]["koboldai"]["rel_url"] == "/api"


def test_the_routes_need_a_key(server):
    for path in ("/api/v1/generate", "/api/latest/model", "/api/extra/abort", "/api/extra/generate/check"):
        status, _, reply = server.send(path, SEEDED)
        assert (status, reply["detail"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    "body", [LITE, TAVERN, TAVERN | LOWEST, TAVERN | HIGHEST, TAVERN | LOWEST | {"mirostat": 2}, LITE | {"prompt": ""}]
)
def test_real_clients_get_the_same_text_streamed_and_unstreamed(server, body):
    body = {"prompt": "Hello", **body, "sampler_seed": 5, "max_length": 40}
    status, headers, reply = server.send("/api/v1/generate", body, OURS)
    assert (status, "rep_pen_range, rep_pen_slope" in headers["x-cypris-ignored-fields"]) == (200, True)
    with open_stream(server, body) as stream:
        chunks = events(stream)
    text = "".join(chunk["token"] for chunk in chunks)
    assert reply == {"results": [{"text": text, "finish_reason": chunks[-1]["finish_reason"]}]}


@pytest.mark.parametrize(
    ("kobold", "openai"),
    [
        ({"rep_pen": 3}, {"repetition_penalty": 3}),
        ({"typical": 0.2}, {"typical_p": 0.2}),
        ({"eps_cutoff": 0.05}, {"epsilon_cutoff": 0.05}),
        ({"sampler_seed": 4}, {"seed": 4}),
        ({"stop_sequence": ["", " aa"]}, {"stop": " aa"}),
        ({"stop_sequence": [" aa"], "trim_stop": False}, {"stop": " aa", "include_stop_str_in_output": True}),
        ({"banned_tokens": [" aa"]}, {"banned_strings": [" aa"]}),
        ({"temperature": 1, "dynatemp_range": 3}, {"dynatemp_min": 0, "dynatemp_max": 4}),
        ({"mirostat": 2, "mirostat_tau": 2, "top_k": 1}, {"mirostat_mode": 2, "mirostat_tau": 2, "mirostat_eta": 0.1}),
        (
            {"dry_multiplier": 9, "dry_allowed_length": 0, "dry_penalty_last_n": 8, "temperature": 0},
            {"dry_multiplier": 9, "dry_allowed_length": 0, "dry_range": 8, "temperature": 0},
        ),
        (
            {"temperature": 4, "top_p": 0.3, "sampler_order": [6, 0, 1, 3, 4, 2, 5]},
            {"temperature": 4, "top_p": 0.3, "temperature_last": True},
        ),
        ({"temperature": 4, "top_p": 0.3, "sampler_order": [5, 0, 1, 2, 3, 4]}, {"temperature": 4, "top_p": 0.3}),
    ],
)
def test_a_field_does_what_its_openai_twin_does(server, kobold, openai):
    assert generate(server, **kobold) == complete(server, **openai) != complete(server)


def test_no_seed_and_several_choices(server):
    assert generate(server, sampler_seed=-1) != generate(server, sampler_seed=-1)
    assert len({result["text"] for result in call(server, "/api/v1/generate", SEEDED | {"n": 3})["results"]}) == 3


def test_an_order_that_parts_top_k_from_top_p_is_named(server):
    body = SEEDED | {"top_k": 9, "top_p": 0.9, "sampler_order": [6, 0, 1, 3, 4, 2, 5]}
    between = [{"tfs": 1}, {"tfs": 0.9}, {"no_repeat_ngram_size": 2, "sampler_order": [0, 6, 2, 1, 3, 4, 5]}]
    named = [server.send("/api/v1/generate", body | each, OURS)[1]["x-cypris-ignored-fields"] for each in between]
    assert named == [None, "sampler_order", "sampler_order"]


def test_the_details_of_a_sampler_that_is_off_are_named_and_not_checked(server):
    off = {"dry_multiplier": 0, "mirostat": 0, "xtc_probability": 0, "banned_tokens": "", "dynatemp_range": 0}
    idle = {"dry_base": 0, "mirostat_tau": -1, "xtc_threshold": -1, "length_penalty": 2, "dynatemp_exponent": -1}
    status, headers, reply = server.send("/api/v1/generate", SEEDED | off | idle, OURS)
    assert (status, reply["results"][0]["text"]) == (200, generate(server))
    assert re.findall(r"\w+", headers["x-cypris-ignored-fields"]) == list(idle)


def test_bans_of_the_end_token_and_of_brackets(server):
    def favouring(token, **fields):
        return generate(server, logit_bias={token: 100}, bypass_eos=False, **fields)

    (bracket,), (newline,) = ids(server, "]"), ids(server, "\n")
    assert (favouring(EOS), favouring(bracket), favouring(newline, singleline=True)) == ("", "]" * 24, "")
    assert favouring(EOS, ban_eos_token=True) == complete(server, custom_token_bans=[EOS])
    banned = complete(server, custom_token_bans=[EOS, *ids(server, "[]")])
    assert favouring(EOS, use_default_badwordsids=True) == favouring(bracket, use_default_badwordsids=True) == banned
    assert generate(server, logit_bias={EOS: 100}, render_special=True, max_length=2) == "</s></s>"


def test_a_long_prompt_keeps_its_bos_its_memory_and_its_end(server):
    long = {"prompt": "the quick brown fox", "max_context_length": 32}
    assert generate(server, **long) == complete(server, prompt=[BOS, *ids(server, "own fox")])
    assert generate(server, **long, memory="Mem") == complete(server, prompt=[BOS, *ids(server, "Mem fox")])
    assert generate(server, **long, memory="Far too long") == generate(server, **long)
    assert generate(server, max_context_length=10**6) == generate(server)
    halves = complete(server, prompt=[BOS, *ids(server, "pon a time")], max_tokens=11)
    assert generate(server, max_length=22, max_context_length=22) == halves


@pytest.mark.parametrize(
    "fault",
    [
        {"prompt": None},
        {"max_length": 99, "max_context_length": 64},
        {"rep_pen": -1},
        {"typical": "high"},
        {"sampler_order": [0, 0, 1]},
        {"mirostat": 3},
        {"mirostat_tau": -1, "mirostat": 2},
        {"dynatemp_exponent": -1, "dynatemp_range": 1},
        {"grammar": "root ::= missing"},
        {"images": ["AAAA"]},
        {"genkey": "k" * 2000},
        {"logit_bias": {VOCAB: 1}},
        {"n": 2},
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(server, fault):
    status, _, reply = server.send("/api/extra/generate/stream", SEEDED | fault, OURS)
    assert (status, reply["detail"]["msg"]) == (400, reply["error"]["message"])
    assert reply["detail"]["msg"].startswith(f"{next(iter(fault))}: ")


def test_a_failure_within_a_stream_is_no_message(server):
    """Kobold Lite would show a message without a token as "undefined"."""
    with open_stream(server, SEEDED | {"allowed_token_ids": [70], "token_ban_ranges": [[[70], 2, 1]]}) as stream:
        text = stream.read().decode()
    assert re.findall("event: (.*)", text) == ["message", "message", "error"]
    assert json.loads(text.rpartition("data: ")[2])["detail"]["type"] == "invalid_request_error"


def test_another_frontend_checks_and_aborts_only_the_generation_with_the_key(frontends):
    one, two = frontends
    with ThreadPoolExecutor() as pool, open_stream(one, ENDLESS), open_stream(one, ENDLESS | {"genkey": "b"}) as stream:
        reply = pool.submit(call, one, "/api/v1/generate", ENDLESS | {"genkey": "a"})
        early = eventually(lambda: check(two, "a"))
        for body, headers in [(b"", OURS), ({"genkey": ""}, OURS), ({"genkey": "c"}, OURS), ({"genkey": "a"}, THEIRS)]:
            assert call(two, "/api/extra/abort", body, headers) == {}
        assert check(two, "a", THEIRS) == check(two, "") == ""
        later = eventually(lambda: (text := check(two, "a")) != early and text)
        assert (later.startswith(early), two.metric("num_requests_running")) == (True, 3)

        call(two, "/api/extra/abort", {"genkey": "a"})
        (result,) = reply.result(20)["results"]
        assert (result["text"].startswith(later), result["finish_reason"]) == (True, None)
        eventually(lambda: call(two, "/api/extra/generate/check?genkey=a")["results"] == [{"text": result["text"]}])
        assert two.metric("num_requests_running") == 2

        call(two, "/api/extra/abort", {"genkey": "b"})
        assert "".join(chunk["token"] for chunk in events(stream)).startswith(early)
    eventually(lambda: two.metric("num_requests_running") == 0)


def test_a_check_respects_stop_sequences(frontends):
    one, two = frontends
    text = generate(one, genkey="stops", stop_sequence=[" aa"])
    assert generate(one).startswith(f"{text} aa")
    eventually(lambda: check(two, "stops") == text != "")
