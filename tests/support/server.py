"""The `cypris` command as a user runs it: real processes, on a free port, with a temporary folder of their own."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

CYPRIS = (sys.executable, "-m", "cypris")
OWN_VARIABLES = ("CYPRIS_", "TRITON_", "RAY_", "GLOO_")
START_SECONDS = 300  # The first start downloads the model.
ENDLESS = {"max_tokens": 30000, "ignore_eos": True}


def eventually(condition, seconds=20):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_certificate(folder, name):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext subjectAltName=IP:127.0.0.1"
    command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_nothing_is_left(service, tree):
    eventually(lambda: service.process.poll() is not None and not any(map(is_alive, tree)), 15)
    assert not list(service.temporary.glob("cypris*"))


def metric_in(page, name, labels):
    families = text_string_to_metric_families(page)
    samples = [sample for family in families for sample in family.samples if sample.name == f"cypris:{name}"]
    (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    return value


def assert_all_is_freed(server):
    levels = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    eventually(lambda: not any(map(server.metric, levels)))


def listening_hosts(processes):
    sockets = [each for process in processes for each in process.net_connections("tcp")]
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}


def fault(rank, function, action):
    """The variables for tests/support/faults."""
    return {"PYTHONPATH": str(Path(__file__).with_name("faults")), "FAULT": f"{rank} {function} {action}"}


class Service:
    def __init__(self, *words, command=CYPRIS, cwd=None, **variables):
        self.temporary = Path(tempfile.mkdtemp(prefix="t"))  # Short, since a socket's path is limited.
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed on exit)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(OWN_VARIABLES)}
        environment |= {"CYPRIS_DEVICE": "cpu", "CYPRIS_PORT": "0", "TMPDIR": str(self.temporary), **variables}
        self.process = psutil.Popen(
            [*command, *map(str, words)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=environment,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.log)
        tree = self.tree()
        self.press_control_c()
        for survivor in psutil.wait_procs(tree, 15)[1]:
            survivor.kill()
        self._log.close()
        shutil.rmtree(self.temporary)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern):
        eventually(lambda: self.process.poll() is not None or re.search(pattern, self.log), START_SECONDS)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def press_control_c(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)

    def tree(self):
        return [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []

    def running(self, module):
        return [process for process in self.tree() if is_alive(process) and process.cmdline()[-1:] == [module]]


class Server(Service):
    """A service that speaks HTTP. Entering waits for its ready line."""

    def __enter__(self):
        try:
            self.url, self.model = self.wait_for(r"ready at (\S+), serving (\S+) with").groups()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)
        return self

    def __exit__(self, *failure):
        if hasattr(self, "client"):
            self.client.close()
        super().__exit__(*failure)

    def complete(self, prompt, **fields):
        """Through the official client. Fields that it does not know go into the body as they are."""
        return self.client.completions.create(
            model=self.model, prompt=prompt, stream=fields.pop("stream", False), extra_body=fields
        )

    def chat(self, messages, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            model=self.model, messages=messages, stream=fields.pop("stream", False), extra_body=fields
        )

    def send(self, path, body=None, headers=None, method=None, seconds=60):
        """Returns the status, the headers and the body, which is parsed if it is JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=seconds)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        is_json = response.headers.get("content-type") == "application/json"
        return response.status, response.headers, json.loads(text) if is_json else text

    def metric(self, name, **labels):
        return metric_in(self.send("/metrics")[2], name, labels)


@contextlib.contextmanager
def two_frontends(model, folder, *engine_flags):
    """Of one engine, which serves the model as "tiny". Both take the keys "ours" and "theirs"."""
    link = ("--engine", f"ipc://{folder}/e")
    frontend = ("frontend", *link, "--api-keys", "ours", "theirs")
    engine = Service("engine", model, *link, "--served-model-name", "tiny", *engine_flags)
    with engine, Server(*frontend) as one, Server(*frontend) as two:
        yield one, two
        assert "Traceback" not in one.log + two.log
