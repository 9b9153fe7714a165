"""`cypris chat` and `cypris complete`, through pipes and a pseudo-terminal, against a real server."""

import os
import pty
import re
import select
import shutil
import signal
import socket
import subprocess

import pytest

from cypris.terminal.escapes import printable
from tests.support.models import edit_json
from tests.support.server import CYPRIS, Server, eventually

KEY = "sesame"
CONTEXT = 30000


@pytest.fixture(scope="module")
def server(tiny):
    with Server("run", tiny, "--api-keys", KEY, "--max-model-len", CONTEXT, "--served-model-name", "tiny") as started:
        started.client.api_key = KEY
        yield started


def environment(key=KEY):
    return {name: value for name, value in os.environ.items() if "API_KEY" not in name} | {"CYPRIS_API_KEY": key}


def run(url, *words, text="", key=KEY):
    command = [*CYPRIS, *words, "--url", url, "--temperature", "0", "--max-tokens", "40"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=environment(key))
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def reply(server, *turns):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return server.chat(messages, temperature=0, max_tokens=40).choices[0].message.content


class Terminal:
    def __init__(self, *words):
        self._screen, theirs = pty.openpty()
        variables = environment() | {"TERM": "xterm", "INPUTRC": os.devnull}
        command = ["setsid", "--ctty", *CYPRIS, *words]
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)

    def type(self, keys, until=r"\x1b\[\?2004h> $|\n> $"):
        """Returns what appears, up to the next prompt."""
        shown, unsent = b"", keys.encode()
        while unsent or not re.search(until.encode(), shown):
            readable, writable, _ = select.select([self._screen], [self._screen] if unsent else [], [], 30)
            assert readable or writable, shown
            if readable:
                shown += os.read(self._screen, 65536)
            else:
                unsent = unsent[os.write(self._screen, unsent[:256]) :]
        return shown.decode(errors="replace").replace("\r", "")


def test_piped_lines_are_a_conversation(server):
    first = reply(server, "Be brief", "né")
    second = reply(server, "Be brief", "né", first, "more")
    assert re.search(r"[\x00-\x08\x0e-\x1f]", first + second), "the model's noise should hold control characters"
    shown = run(f"{server.url}/v1/", "chat", "--system-prompt", "Be brief", text="\ufeffné\r\n\r\nmore")
    assert shown == (0, printable(f"{first}\n{second}\n"), "")


def test_quick_completion(server):
    text = server.complete("two\nlines", temperature=0, max_tokens=40).choices[0].text
    assert run(server.url, "complete", "-q", "-", text="two\nlines") == (0, printable(text) + "\n", "")


def test_escape_sequences_become_text():
    assert printable("\x1b]0;a\x07\x9b2J\x7f\r\n\té") == "\\x1b]0;a\\x07\\x9b2J\\x7f\n\té"


def test_errors_name_their_remedy(server):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        failures = {"cypris run MODEL": run(f"127.0.0.1:{unheard.getsockname()[1]}", "chat")}
    failures["refused the API key"] = run(server.url, "chat", key="wrong")
    failures["use 'tiny'"] = run(server.url, "complete", "-q", "a", "--model-name", "other")
    for remedy, (status, output, errors) in failures.items():
        assert (status, output, errors.count("\n")) == (1, "", 1) and remedy in errors


def test_line_editing_history_and_a_full_context(server):
    words = "--url", server.url, "--system-prompt", "Be brief", "--temperature", "0", "--max-tokens", "40"
    expected = printable(reply(server, "Be brief", "Hello"))
    with Terminal("chat", *words) as terminal:
        assert "Talking to tiny" in terminal.type("")
        assert expected in terminal.type("ello\x01H\n")
        assert "/clear starts a new one" in terminal.type("🙂" * (CONTEXT // 4) + "\n")
        terminal.type("/clear\n")
        assert expected in terminal.type("\x1b[A" * 3 + "\n")
        terminal.type("/clear\n")
        assert printable(reply(server, "Be brief", "a\nb")) in terminal.type("\x1b[200~a\rb\x1b[201~\n")
        terminal.type("\x04", until="\n")
        assert terminal.process.wait(10) == 0


def test_control_c_stops_only_the_reply(server):
    worker = server.running("cypris_workers")[0]
    with Terminal("complete", "--url", server.url, "--temperature", "0") as terminal:
        terminal.type("")
        worker.send_signal(signal.SIGSTOP)  # So that the reply cannot end first.
        try:
            terminal.type("a\n", until="\n")
            eventually(lambda: server.metric("num_requests_running") == 1)
            assert "Traceback" not in terminal.type("\x03")
            eventually(lambda: server.metric("num_requests_running") == 0)
        finally:
            worker.send_signal(signal.SIGCONT)
        assert printable(server.complete("b", temperature=0).choices[0].text[:8]) in terminal.type("b\n")


@pytest.mark.slow
def test_no_template_and_a_server_that_goes_away(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "base") / "tokenizer_config.json", chat_template=...)
    with Server("run", tmp_path / "base") as server, Terminal("complete", "--url", server.url) as terminal:
        status, _, errors = run(server.url, "chat", "-q", "Hello")
        assert status == 1 and "no chat template" in errors
        terminal.type("")
        server.running("cypris_workers")[0].send_signal(signal.SIGSTOP)
        terminal.type("a\n", until="\n")
        eventually(lambda: server.metric("num_requests_running") == 1)
        server.press_control_c()
        assert "Error: the reply failed: the server is shutting down" in terminal.type("")
