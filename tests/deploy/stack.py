"""A cluster that `make` starts, in a folder of its own."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from deploy.cluster.state import Cluster, Folders
from tests.deploy.tools import ROOT
from tests.support.server import OWN_VARIABLES, free_port, is_alive

FRONTENDS = ["frontend-1", "frontend-2", "frontend-3"]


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

    def total(self, name):
        return sum(each.value for each in self.samples() if each.name == f"cypris:{name}")

    def port_of(self, name):
        (url,) = (each.ready_url for each in Cluster.read(self.folders).services if each.name == name)
        return urllib.parse.urlsplit(url).port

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
