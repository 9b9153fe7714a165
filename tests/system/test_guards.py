"""Tenants, logs and overload, with the real engine."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from tests.support.server import ENDLESS, Server, Service, eventually

pytestmark = pytest.mark.slow

SECRET = "xyzzyplugh"
POOLING = ("--pooler-config", '{"normalize": true}')  # The model both generates and embeds.
SALTS = ("ours", "theirs", "", "ours")


def bodies(text):
    turns, short = [{"role": "user", "content": text}], {"max_tokens": 1}
    return {
        "/v1/completions": {"prompt": text, **short},
        "/v1/chat/completions": {"messages": turns, **short},
        "/v1/messages": {"messages": turns, **short},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
        "/api/v1/generate": {"prompt": text, "max_length": 1},
        "/api/extra/generate/stream": {"prompt": text, "max_length": 1},
        "/v1/embeddings": {"input": text},
        "/v1/rerank": {"query": "a", "documents": [text]},
        "/v1/score": {"queries": "a", "documents": [text]},
    }


def records(service):
    return [json.loads(line) for line in service.log.rpartition("\n")[0].splitlines()]


@pytest.fixture(scope="module")
def server(tiny):
    options = ("--log-format", "json", "--max-num-seqs", 2, "--max-waiting-requests", 2)
    with Server("run", tiny, *POOLING, *options) as started:
        yield started
        assert SECRET not in started.log and "Traceback" not in started.log


def cached_tokens(server, path, body):
    """From the request's line in the log, since Kobold's replies have no counts."""
    status, headers, reply = server.send(path, body)
    assert status == 200, reply
    (line,) = eventually(
        lambda: [each for each in records(server) if each.get("request_id") == headers["x-request-id"]]
    )
    return line["cached_tokens"]


@pytest.mark.parametrize("path", bodies(""))
def test_a_cache_salt_keeps_tenants_apart_on_every_api(server, path):
    body = bodies(f"{path} {SECRET} " * 4)[path]
    *apart, again = (cached_tokens(server, path, body | {"cache_salt": salt}) for salt in SALTS)
    assert (apart, again >= 48) == ([0, 0, 0], True)


@pytest.mark.parametrize(
    "fields",
    [{"n": 2}, {"best_of": 2, "temperature": 1}, {"use_beam_search": True, "n": 2}, {"banned_strings": ["ab"]}],
    ids=str,
)
def test_and_in_every_way_of_generating(server, fields):
    body = {"prompt": f"{fields} {SECRET} " * 4, "max_tokens": 3}
    assert cached_tokens(server, "/v1/completions", body | fields | {"cache_salt": "ours"}) < len(body["prompt"])
    *apart, again = (cached_tokens(server, "/v1/completions", body | {"cache_salt": salt}) for salt in SALTS[1:])
    assert (apart, again >= 48) == ([0, 0], True)


def test_and_in_a_batch_file(tiny, tmp_path):
    asked = [(path, bodies(path * 8)[path]) for path in ("/v1/completions", "/v1/chat/completions", "/v1/embeddings")]
    lines = [
        {"custom_id": f"{path} {number}", "method": "POST", "url": path, "body": body | {"cache_salt": salt}}
        for path, body in asked
        for number, salt in enumerate(SALTS)
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    options = ("--model", tiny, "--max-model-len", 256, "--max-num-seqs", 1, "--log-format", "json", *POOLING)
    with Service("run-batch", "-i", "in", "-o", "out", *options, cwd=tmp_path) as batch:
        assert batch.process.wait(300) == 0 and records(batch)
    usages = [json.loads(line)["response"]["body"]["usage"] for line in (tmp_path / "out").read_text().splitlines()]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]
    assert [sorted(hits[start : start + 4]) for start in (0, 4, 8)] == [[False, False, False, True]] * 3


def test_every_process_logs_in_json(server):
    assert {line["process"].split()[0] for line in records(server)} >= {"cypris", "engine", "worker"}
    assert all({"time", "level", "message"} <= line.keys() for line in records(server))


def test_a_full_queue_refuses_at_once_and_then_takes_requests_again(server):
    address, body = urlsplit(server.url), json.dumps({"prompt": SECRET, "n": 4, **ENDLESS})
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: (server.metric("num_requests_running"), server.metric("num_requests_waiting")) == (2, 2))
        for path, asked in bodies("Hi").items():
            status, headers, _ = server.send(path, asked | {"stream": True})
            assert (status, int(headers["retry-after"]) > 0) == (429, True)
        assert server.send("/health")[0] == server.send("/tokenize", {"prompt": "Hi"})[0] == 200
    eventually(lambda: server.send("/v1/completions", {"prompt": "Hi"})[0] == 200)
