"""`make cluster` and `make down`, as a user runs them."""

import contextlib
import json
import os
import re
import socket
import stat
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from deploy.cluster.state import Cluster, Folders
from tests.deploy.tools import ROOT, alert_rules, dashboard, dashboard_targets
from tests.support.models import write_tiny_model
from tests.support.server import ENDLESS, OWN_VARIABLES, eventually, free_port, is_alive, listening_hosts

pytestmark = pytest.mark.cluster
FRONTENDS = ["frontend-1", "frontend-2", "frontend-3"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)
    return folder


class Stack:
    def __init__(self, folder, model, args=""):
        self.folders, self.port = Folders(folder), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._variables = {"CLUSTER_FOLDER": folder, "MODEL": model, "PORT": self.port, "ARGS": f"--device cpu {args}"}
        self._mark = str(folder)

    def make(self, target, status=0, **changes):
        variables = self._variables | changes | {"BIN": Path(sys.executable).parent, "INSTALLED": "Makefile"}
        theirs = (*OWN_VARIABLES, "MAKE")
        result = subprocess.run(
            ["make", "--old-file=Makefile", target, *(f"{name}={value}" for name, value in variables.items())],
            cwd=ROOT,
            env={name: value for name, value in os.environ.items() if not name.startswith(theirs)}
            | {"STACK": self._mark, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status and "Traceback" not in result.stdout, result.stdout
        return result.stdout

    def services(self):
        return {each.name: psutil.Process(each.processes[0].pid) for each in Cluster.read(self.folders).services}

    def tree(self):
        return [each for top in self.services().values() for each in (top, *top.children(recursive=True))]

    def assert_nothing_is_left(self, tree=()):
        marked = [each for each in psutil.process_iter(["environ"]) if self._is_marked(each.info["environ"])]
        assert not [each for each in (*tree, *marked) if is_alive(each)]
        assert not self.folders.running.exists()

    def _is_marked(self, environment):
        return environment and environment.get("STACK") == self._mark

    def samples(self):
        families = text_string_to_metric_families(fetch(f"{self.url}/metrics"))
        return [sample for family in families for sample in family.samples]

    def running(self):
        return sum(each.value for each in self.samples() if each.name == "cypris:num_requests_running")

    def ask_prometheus(self, route, **fields):
        url = f"{Cluster.read(self.folders).prometheus_url}/api/v1/{route}?{urllib.parse.urlencode(fields)}"
        return json.loads(fetch(url))["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.ask_prometheus("query", query=query)["result"]]

    def served_by(self, request_id):
        return [name for name in FRONTENDS if request_id in self.folders.log(name).read_text()]


def fetch(url):
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


@contextlib.contextmanager
def stack_of(*arguments):
    stack = Stack(*arguments)
    try:
        yield stack
    finally:
        stack.make("down")


def test_the_stack_from_start_to_end(tiny, tmp_path):
    with stack_of(tmp_path, tiny, "--api-keys ours --served-model-name tiny") as stack:
        assert "No cluster is running" in stack.make("down")
        said, record = stack.make("cluster"), Cluster.read(stack.folders)
        assert all(str(each) in said for each in (stack.url, record.prometheus_url, stack.folders.logs))
        _is_private(stack)
        _a_second_start_changes_nothing(stack)
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="ours", max_retries=0, timeout=120) as client:
            _streams_and_aborts(stack, client)
            before = sum(each.value for each in stack.samples() if each.name == "cypris:generation_tokens_total")
            tokens = _outlives_frontends(stack, client)
        eventually(lambda: stack.values("sum(cypris:generation_tokens_total)") == [before + tokens], 60)
        _prometheus_takes_every_query(stack)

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
    assert stack.services() == services


def _streams_and_aborts(stack, client):
    ask = {"model": "tiny", "prompt": "Hello", "extra_body": ENDLESS, "extra_headers": {"X-Request-Id": "mine-1"}}
    with client.completions.create(**ask, stream=True) as stream:
        assert stream.response.headers["x-request-id"] == "mine-1"
        for _ in range(3):
            next(stream)
        assert stack.running() == 1
    eventually(lambda: stack.running() == 0)
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(**ask, timeout=0.5)
    eventually(lambda: stack.running() == 0)


def _outlives_frontends(stack, client):
    """Returns how many tokens it has asked for."""
    replies = []

    def who_serves():
        ask = {"model": "tiny", "prompt": "Hello", "max_tokens": 7, "extra_body": {"ignore_eos": True}}
        replies.extend(new := [client.completions.create(**ask) for _ in range(9)])
        return {name for reply in new for name in eventually(lambda reply=reply: stack.served_by(reply.id))}

    eventually(lambda: who_serves() == set(FRONTENDS))  # A scrape may take a frontend's turn.
    services = stack.services()
    for name, end in (("frontend-1", psutil.Process.kill), ("frontend-2", psutil.Process.terminate)):
        tree = [services[name], *services[name].children(recursive=True)]
        end(services[name])
        eventually(lambda tree=tree: not any(map(is_alive, tree)))
        assert name not in who_serves()
    assert "Starting again: frontend-1, frontend-2." in stack.make("cluster")
    assert stack.services()["engine"] == services["engine"]
    eventually(lambda: who_serves() == set(FRONTENDS))
    assert all(len(stack.served_by(reply.id)) == 1 for reply in replies)
    return 7 * len(replies)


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
