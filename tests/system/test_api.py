"""The HTTP API, mostly through the official client. The model's text is noise, and rich in split characters."""

import json
import socket
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from urllib.parse import urlsplit

import openai
import pytest

from cypris import __version__
from tests.support.models import VOCAB
from tests.support.server import Server, eventually

CONTEXT = 30000
SEEDED = {"seed": 3, "max_tokens": 40, "ignore_eos": True, "temperature": 1}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(tiny):
    with Server("run", tiny, "--served-model-name", "tiny", "org/alias", "--max-model-len", CONTEXT) as started:
        yield started
        assert "Traceback" not in started.log


def test_models_health_and_version(server):
    cards = server.client.models.list().data
    assert [(card.id, card.max_model_len) for card in cards] == [("tiny", CONTEXT), ("org/alias", CONTEXT)]
    assert server.client.models.retrieve("org/alias").id == "org/alias"
    assert server.send("/health")[::2] == (200, "")
    assert server.send("/version")[2] == {"version": __version__}
    with pytest.raises(openai.NotFoundError, match="'other' is not served here"):
        server.client.completions.create(model="other", prompt="a")
    assert server.send("/v1/nothing")[2]["error"]["type"] == "not_found_error"


def test_tokenize_and_detokenize(server):
    reply = server.send("/v1/tokenize", {"prompt": "né 🙂"})[2]
    assert (reply["count"], len(reply["tokens"]), reply["max_model_len"]) == (8, 8, CONTEXT)
    assert server.send("/v1/detokenize", {"tokens": reply["tokens"]})[2] == {"prompt": "né 🙂"}
    tokens = server.send("/tokenize", {"messages": HELLO})[2]["tokens"]
    assert server.send("/detokenize", {"tokens": tokens})[2]["prompt"] == "user: Hello\nassistant:"


def test_token_ids_and_batches_of_prompts_equal_their_texts(server):
    ids = [server.send("/v1/tokenize", {"prompt": text})[2]["tokens"] for text in ("one", "three")]
    texts = [server.complete(prompt, **SEEDED).choices[0].text for prompt in ("one", "three")]
    assert server.complete(ids[0], **SEEDED).choices[0].text == texts[0] != texts[1]
    for batch in (ids, ["one", "three"]):
        reply = server.complete(batch, n=2, **SEEDED)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in reply.choices[::2]] == texts
        assert len({choice.text for choice in reply.choices}) == 4
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (8, 160, 168)


@pytest.mark.parametrize("fields", [{}, {"echo": True, "logprobs": 2}, {"stop": ["a", "\n"], "logprobs": 0}])
def test_streamed_completions_equal_unstreamed_ones(server, fields):
    whole = server.complete("Héllo", n=3, **SEEDED, **fields)
    *chunks, last = server.complete(
        "Héllo", n=3, stream=True, stream_options={"include_usage": True}, **SEEDED, **fields
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [part for (part,) in (chunk.choices for chunk in chunks) if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        if choice.logprobs:
            for column in ("tokens", "text_offset", "token_logprobs"):
                streamed = [value for part in parts for value in getattr(part.logprobs, column)]
                assert streamed == pytest.approx(getattr(choice.logprobs, column), abs=1e-4)


def test_streamed_chat_equals_unstreamed_chat(server):
    fields = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 5, "logprobs": True, "top_logprobs": 3}
    fields |= {"max_completion_tokens": 30, "extra_body": {"ignore_eos": True, "skip_special_tokens": False}}
    whole = server.client.chat.completions.create(**fields)
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert ours.finish_reason == theirs.finish_reason == "length"
        assert [entry.bytes for entry in ours.logprobs.content] == [entry.bytes for entry in theirs.logprobs.content]
        assert [len(entry.top_logprobs) for entry in ours.logprobs.content] == [3] * 30
        spelled = bytes(byte for entry in ours.logprobs.content for byte in entry.bytes)
        assert spelled.decode(errors="replace") == ours.message.content


def test_stops(server):
    letters = server.send("/v1/tokenize", {"prompt": "abcd"})[2]["tokens"]
    fields = SEEDED | {"logit_bias": dict.fromkeys(letters, 100), "temperature": 5}
    text = server.complete("Hi", **fields).choices[0].text
    stop = text[20:23]
    (cut,) = server.complete("Hi", stop=stop, **fields).choices
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (text[: text.index(stop)], "stop", stop)
    (kept,) = server.complete("Hi", stop=["zz", stop], include_stop_str_in_output=True, **fields).choices
    assert kept.text == cut.text + stop
    (by_id,) = server.complete("Hi", stop_token_ids=letters[-1:], **fields).choices
    assert (by_id.text, by_id.stop_reason) == (text.partition("d")[0], letters[-1])


def test_the_end_token_stops_unless_it_is_ignored(server):
    ended = server.complete("Hi", logit_bias={1: 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)
    ignored = server.complete("Hi", logit_bias={1: 100}, ignore_eos=True, skip_special_tokens=False)
    assert (ignored.choices[0].text, ignored.choices[0].finish_reason) == ("</s>" * 16, "length")


def test_echo_without_output_scores_the_prompt(server):
    reply = server.complete("Hello", echo=True, max_tokens=0, logprobs=1)
    scores = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("Hello", 0)
    assert (scores.tokens, scores.text_offset) == (list("Hello"), [0, 1, 2, 3, 4])
    assert scores.token_logprobs[0] is None and all(logprob < 0 for logprob in scores.token_logprobs[1:])


def test_requests_without_a_seed_differ(server):
    assert len({server.complete("Hi", ignore_eos=True).choices[0].text for _ in range(3)}) == 3


def test_a_cache_salt_keeps_tenants_apart(server):
    replies = [server.complete("x" * 40, max_tokens=1, cache_salt=salt) for salt in ("a", "b", "a")]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 32]


def test_a_ui_that_sends_every_sampler_switched_off_is_served(server):
    off = {"top_k": -1, "top_p": 1, "top_a": 0, "tfs": 1, "typical_p": 1, "dry_multiplier": 0, "guided_json": {}}
    off |= {"guided_grammar": "", "banned_strings": [], "mirostat_mode": 0, "stop": None, "max_tokens": 2.0, "n": 1}
    body = json.dumps({"prompt": "Hi", **off, "api_type": "aphrodite", "bad\r\nname": 1}, indent=1)
    status, headers, _ = server.send("/v1/completions", b"\xef\xbb\xbf" + body.replace("\n", "\r\n").encode())
    assert (status, headers["x-cypris-ignored-fields"]) == (200, "api_type, bad%0D%0Aname")


def test_a_completion_names_the_template_fields_that_it_ignores(server):
    fields = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 1}
    header = "x-cypris-ignored-fields"
    assert server.send("/v1/completions", {"prompt": "Hi", **fields})[1][header] == "chat_template_kwargs"
    assert header not in server.send("/v1/chat/completions", {"messages": HELLO, **fields})[1]


BAD_COMPLETIONS = [
    ("prompt", None),
    ("prompt", ""),
    ("prompt", []),
    ("prompt", [[]]),
    ("prompt", [1, "a"]),
    ("prompt", [-1]),
    ("prompt", [VOCAB]),
    ("prompt", [10**30]),
    ("prompt", [5] * CONTEXT),
    ("prompt", {"a": 1}),
    ("max_tokens", -1),
    ("max_tokens", "many"),
    ("n", 0),
    ("n", 10**9),
    ("best_of", 0),
    ("temperature", -1),
    ("temperature", 1e300),
    ("top_p", 1.5),
    ("top_k", -2),
    ("repetition_penalty", 0),
    ("presence_penalty", 3),
    ("logit_bias", {"word": 1}),
    ("logit_bias", {str(VOCAB): 1}),
    ("logprobs", 21),
    ("stop", [""]),
    ("stop", 3),
    ("stop_token_ids", [2**70]),
    ("stream", "yes"),
    ("suffix", "end"),
    ("guided_regex", "a("),
]
BAD_MESSAGES = [
    ("messages", []),
    ("messages[0]", ["Hello"]),
    ("messages[0].role", [{"content": "Hello"}]),
    ("messages[0].content", [{"role": "user", "content": 3}]),
    ("messages[0].content[0]", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]),
    ("messages", [{"role": "user", "content": "Hello", "deep": json.loads("[" * 100 + "]" * 100)}]),
]


def test_bad_requests_name_their_field_and_disturb_no_other(server):
    expected = server.complete("Hi", **SEEDED | {"max_tokens": 400}).choices[0].text
    neighbour = server.complete("Hi", stream=True, **SEEDED | {"max_tokens": 400})
    cases = [("completions", field, {"prompt": "Hi", field: value}) for field, value in BAD_COMPLETIONS]
    cases += [("chat/completions", field, {"messages": messages}) for field, messages in BAD_MESSAGES]
    cases += [("chat/completions", "top_logprobs", {"messages": HELLO, "top_logprobs": 2})]
    cases += [("tokenize", "prompt", {}), ("detokenize", "tokens", {"tokens": [VOCAB]})]
    for route, field, body in cases:
        status, _, reply = server.send(f"/v1/{route}", body)
        assert (status, reply["error"]["param"]) == (400, field), reply
        assert reply["error"]["message"].startswith(f"{field}: ")
    assert "".join(chunk.choices[0].text for chunk in neighbour) == expected


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not a JSON object"),
        (b"[1]", 400, "not a JSON object"),
        (b'{"prompt": "\xff"}', 400, "prompt: it holds invalid Unicode"),
        (b'{"prompt": "\\ud800"}', 400, "prompt: it holds invalid Unicode"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature: "),
        (b'{"prompt": "a", "top_p": 1e999}', 400, "top_p: "),
        (b'{"prompt": "' + b"a" * 2000 + b'", "echo": true, "logprobs": 20, "n": 100}', 400, "logprobs: "),
        (b'{"prompt": ' + b"[" * 100_000, 400, "nested too deeply"),
        (b" " * (2**24 + 1), 413, "larger than the limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_broken_bodies(server, body, status, cause):
    reply = server.send("/v1/completions", body)
    assert (reply[0], cause in reply[2]["error"]["message"]) == (status, True), reply


@pytest.mark.parametrize("field", ["max_tokens", "seed", "top_k", "truncate_prompt_tokens"])
def test_huge_numbers_are_capped_where_that_is_what_they_mean(server, field):
    assert server.complete("Hi", logit_bias={1: 100}, **{field: 10**30}).choices[0].finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    aborted, address = server.metric("request_success_total", finished_reason="abort"), urlsplit(server.url)
    body = json.dumps({"prompt": "Hi", "n": 3, "max_tokens": CONTEXT, "ignore_eos": True, "stream": stream})
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: server.metric("num_requests_running") == 3)
        assert server.metric("kv_cache_usage_perc") > 0
    eventually(lambda: server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0, 3)
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 3


def test_oversized_prompts_do_not_keep_a_chat_waiting(server):
    with ThreadPoolExecutor(8) as pool:
        oversized = [pool.submit(server.send, "/v1/completions", {"prompt": "word " * 200_000}) for _ in range(8)]
        wait(oversized, return_when=FIRST_COMPLETED)
        assert server.send("/tokenize", {"messages": HELLO})[0] == 200
        assert sum(not reply.done() for reply in oversized) >= 4
    assert {reply.result()[2]["error"]["code"] for reply in oversized} == {"context_length_exceeded"}


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    before = list(map(server.metric, names))
    server.complete("Hello", **SEEDED)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [5, 40, 1]


def test_keys_guard_all_but_the_public_routes(tiny):
    with Server("run", tiny, "--api-keys", "sesame", "swordfish", "--max-model-len", 20) as server:
        for path in ("/v1/models", "/tokenize", "/unknown"):
            assert server.send(path)[0] == server.send(path, headers={"authorization": "Bearer sesam"})[0] == 401
        with pytest.raises(openai.AuthenticationError):
            server.complete("Hi")
        assert server.send("/v1/models", headers={"x-api-key": "sesame"})[0] == 200
        assert [server.send(path)[0] for path in ("/health", "/version", "/metrics")] == [200] * 3
        preflight = {"origin": "http://localhost:8000", "access-control-request-method": "POST"}
        assert server.send("/v1/completions", headers=preflight, method="OPTIONS")[0] == 200

        server.client.api_key = "swordfish"
        reply = server.complete("Hi", max_tokens=1000, ignore_eos=True)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (20, "length")
        assert "sesam" not in server.log and "swordfish" not in server.log
