"""`make cluster` and `make down`, as a user runs them."""

import re
import socket
import stat
import urllib.error
import urllib.request

import openai
import pytest

from deploy.cluster.state import Cluster
from tests.deploy.stack import FRONTENDS, fetch, stack_of
from tests.deploy.tools import alert_rules, dashboard, dashboard_targets
from tests.support.models import write_tiny_model
from tests.support.server import ENDLESS, eventually, is_alive, listening_hosts

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)
    return folder


def test_the_stack_from_start_to_end(tiny, tmp_path):
    with stack_of(tmp_path, tiny, "--admin-key admin --served-model-name tiny --drain-timeout 100") as stack:
        assert "No cluster is running" in stack.make("down")
        said, record = stack.make("cluster", CYPRIS_API_KEY="ours"), Cluster.read(stack.folders)
        assert all(str(each) in said for each in (stack.url, record.prometheus_url, stack.folders.logs))
        _is_private(stack)
        _a_second_start_changes_nothing(stack)
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="ours", max_retries=0, timeout=120) as client:
            _streams_and_aborts(stack, client)
            _counts_tokens_once(stack, client)
            _outlives_frontends(stack, client)
        _prometheus_takes_every_query(stack)
        _revives_with_no_model(stack)

        tree = stack.tree()
        stack.services()["nginx"].kill()  # Its workers keep the port.
        assert "has stopped" in stack.make("down")
        stack.assert_nothing_is_left(tree)


def _is_private(stack):
    secret, tree = stack.folders.secret, stack.tree()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (secret, secret.parent)] == [0o600, 0o700]
    told = [" ".join(each.cmdline()) for each in tree] + [log.read_text() for log in stack.folders.logs.iterdir()]
    assert not any(secret.read_text() in text for text in told)
    assert listening_hosts(tree) == {"127.0.0.1"}
    with (
        openai.OpenAI(base_url=f"{stack.url}/v1", api_key="other") as client,
        pytest.raises(openai.AuthenticationError),
    ):
        client.completions.create(model="tiny", prompt="long " * 10**6)


def _a_second_start_changes_nothing(stack):
    services = stack.services()
    assert "runs already" in stack.make("cluster")
    assert "other options" in stack.make("cluster", 2, MODEL="another")
    assert "another CYPRIS_API_KEY" in stack.make("cluster", 2, CYPRIS_API_KEY="other")
    assert stack.services() == services


def _streams_and_aborts(stack, client):
    ask = {"model": "tiny", "prompt": "Hello", "extra_body": ENDLESS, "extra_headers": {"X-Request-Id": "mine-1"}}
    with client.completions.create(**ask, stream=True) as stream:
        assert stream.response.headers["x-request-id"] == "mine-1"
        for _ in range(3):
            next(stream)
        assert stack.total("num_requests_running") == 1
    eventually(lambda: stack.total("num_requests_running") == 0)
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(**ask, timeout=0.5)
    eventually(lambda: stack.total("num_requests_running") == 0)


def _who_serves(stack, client):
    """Nine requests of seven tokens."""
    ask = {"model": "tiny", "prompt": "Hello", "max_tokens": 7, "extra_body": {"ignore_eos": True}}
    replies = [client.completions.create(**ask) for _ in range(9)]
    servers = [eventually(lambda reply=reply: stack.served_by(reply.id)) for reply in replies]
    return {name for (name,) in servers}


def _counts_tokens_once(stack, client):
    before = stack.total("generation_tokens_total")
    _who_serves(stack, client)
    eventually(lambda: stack.values("sum(cypris:generation_tokens_total)") == [before + 9 * 7], 60)


def _outlives_frontends(stack, client):
    eventually(lambda: _who_serves(stack, client) == set(FRONTENDS))  # A scrape may take a frontend's turn.
    services, ports = stack.services(), {name: stack.port_of(name) for name in FRONTENDS}
    services["frontend-1"].kill()
    eventually(lambda: not _listens(ports["frontend-1"]))
    assert "frontend-1" not in _who_serves(stack, client)

    ask = {"model": "tiny", "prompt": "Hello", "stream": True, "extra_body": ENDLESS}
    streams = [client.completions.create(**ask) for _ in range(4)]  # Each of the two gets some.
    services["frontend-2"].terminate()
    eventually(lambda: not _listens(ports["frontend-2"]))
    assert _who_serves(stack, client) == {"frontend-3"}
    assert is_alive(services["frontend-2"]) and stack.total("num_requests_running") == 4
    for stream in streams:
        stream.close()
    eventually(lambda: not is_alive(services["frontend-2"]))

    assert "Starting again: frontend-1, frontend-2." in stack.make("cluster")
    assert stack.services()["engine"] == services["engine"]
    eventually(lambda: _who_serves(stack, client) == set(FRONTENDS))
    for port in ports.values():  # That start had no CYPRIS_API_KEY.
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(f"http://127.0.0.1:{port}/v1/models")


def _revives_with_no_model(stack):
    fetch(urllib.request.Request(f"{stack.url}/v1/model/unload", headers={"x-api-key": "admin"}, method="DELETE"))
    (victim := stack.services()["frontend-3"]).terminate()
    eventually(lambda: not is_alive(victim))
    assert "Starting again: frontend-3." in stack.make("cluster")


def _listens(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


def _prometheus_takes_every_query(stack):
    for query, _ in dashboard_targets():
        if "spec_decode" not in query:
            eventually(lambda query=query: stack.values(query), 60)  # A rate needs two scrapes.
        stack.values(query)
    met = {rule["alert"] for rule in alert_rules() if stack.values(rule["expr"])}
    assert met <= {"CyprisSlowFirstTokens"}  # On a busy machine.
    (group,) = stack.ask_prometheus("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in alert_rules()]


def test_queries_name_only_what_replicas_expose(tiny, tmp_path):
    with stack_of(tmp_path, tiny, "-dp 2 --speculative-model [ngram] --log-format json") as stack:
        stack.make("cluster")
        samples = stack.samples()
    assert [each.value for each in samples if each.name == "cypris:engine_ready"] == [1, 1]
    exposed = {each.name: {*each.labels, "job", "instance"} for each in samples} | {"up": {"job", "instance"}}
    pairs = {pair for each in samples for pair in each.labels.items()} | {("job", "cypris")}
    alerts = [(rule["expr"], rule["annotations"]["summary"]) for rule in alert_rules()]
    variables = [(each["query"], "") for each in dashboard()["templating"]["list"] if each["type"] == "query"]
    for query, text in dashboard_targets() + alerts + variables:
        assert set(re.findall(r'(\w+)="([^"]*)"', query)) <= pairs, query
        bare = re.sub(r'"[^"]*"|\[[^\]]*\]|\bby\b|\w+\(|\bsum\b|\bmax\b', " ", query)  # Metrics and labels are left.
        names = set(re.findall(r"[A-Za-z_][\w:]*", bare))
        metrics = {name for name in names if ":" in name or name == "up"}
        assert metrics and metrics <= exposed.keys(), query
        labels = (names - metrics) | set(re.findall(r"{{ ?(?:\$labels\.)?(\w+) ?}}", text))
        assert all(labels <= exposed[name] for name in metrics), query


def test_a_model_that_does_not_load_leaves_nothing(tmp_path):
    (model := tmp_path / "empty").mkdir()
    with stack_of(tmp_path, model) as stack:
        said = stack.make("cluster", 2)
        assert "engine did not start" in said and "config.json" in said
        stack.assert_nothing_is_left()


def test_what_cannot_work_is_refused_before_anything_starts(tmp_path):
    with stack_of(tmp_path, "unused") as stack:
        with socket.create_server(("127.0.0.1", stack.port)):
            assert f"cannot listen on 127.0.0.1:{stack.port}" in stack.make("cluster", 2)
        assert "did you mean" in stack.make("cluster", 2, ARGS="--max-model-length 5").lower()
        assert "its own --engine" in stack.make("cluster", 2, ARGS="--engine ipc://e")
        stack.assert_nothing_is_left()
        assert not stack.folders.logs.exists()
