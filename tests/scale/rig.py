"""`cypris run` with its real supervisor, frontend and core, and a worker without a model."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tests.scale.planted.hollow_worker import FIRST_WORD, PACE, WORDS
from tests.support.server import metric_in

VOCAB = 2 * (FIRST_WORD + WORDS)
START_SECONDS = 120


class Watched:
    """A process that answers a census."""

    def __init__(self, address):
        self._address = str(address)
        self.pid = self.census()["pid"]

    def census(self):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(self._address)
            with link.makefile("rb") as answer:
                return json.load(answer)

    def cpu_seconds(self):
        """Of all its threads, in the kernel too."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_bytes(self):
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * resource.getpagesize()

    def open_files(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))


class HollowServer:
    def __init__(self, folder):
        self._folder, self.engine_address = folder, f"ipc://{folder}/link"
        (folder / "pace").write_bytes(PACE.pack(0))

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def await_start(self, process):
        deadline = time.monotonic() + START_SECONDS
        while not (ready := re.search(r"ready at http://\S+:(\d+),", self.log)):
            assert process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)
        self.port = int(ready[1])
        self.frontend, self.core = Watched(self._folder / "cypris.http"), Watched(self._folder / "cypris_engine")

    def pace(self, seconds):
        """What each later step takes."""
        with open(self._folder / "pace", "r+b") as file:
            file.write(PACE.pack(seconds))

    def metric(self, name, **labels):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/metrics", timeout=60) as reply:
            return metric_in(reply.read().decode(), name, labels)


@contextlib.contextmanager
def hollow_server(tokenizer=None, **options):
    """`tokenizer` is a folder with a tokenizer.json. Without one, each token is a made-up word."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    with tempfile.TemporaryDirectory(prefix="t") as name, open(Path(name, "log"), "wb") as log:
        server = HollowServer(folder := Path(name))
        if not tokenizer:
            from cypris_workers.random_checkpoint import write_tokenizer  # It imports torch.

            write_tokenizer(tokenizer := folder, VOCAB)
        usual = {"host": "127.0.0.1", "port": 0, "served_model_name": "hollow", "engine": server.engine_address}
        usual |= {"device": "cpu", "max_num_batched_tokens": 8192, "max_restarts": 0}
        flags = [f"--{flag.replace('_', '-')}={value}" for flag, value in (usual | options).items()]
        command = [sys.executable, "-m", "cypris", "run", str(Path(tokenizer).absolute()), *flags]
        with subprocess.Popen(command, stdout=log, stderr=log, env=_environment(folder)) as process:
            try:
                server.await_start(process)
                yield server
            except Exception:
                print(server.log[-4000:], file=sys.stderr)
                raise
            finally:
                process.send_signal(signal.SIGINT)


def _environment(folder):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CYPRIS_")}
    paths = [str(Path(__file__).with_name("planted")), os.environ.get("PYTHONPATH")]
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "HOLLOW_FOLDER": str(folder)}
