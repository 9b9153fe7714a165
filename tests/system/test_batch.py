"""`cypris run-batch`. Runs that need no model show that by naming one that does not exist."""

import codecs
import fcntl
import hashlib
import json
import signal
import subprocess
import sys

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from cypris.cli.main import main
from cypris.http.body import MOST_BODY_BYTES
from cypris.offline.batch.lines import numbered_lines
from cypris.offline.batch.results import model_digest
from cypris_proto.config import ModelConfig
from tests.support.server import CYPRIS, Service, assert_nothing_is_left, eventually

MESSAGES = [{"role": "user", "content": "né 🙂"}]
CHAT = {"url": "/v1/chat/completions", "body": {"messages": MESSAGES, "max_tokens": 3, "logprobs": True}}
BAD_LINES = {
    b"{oops": "not one JSON object",
    b"[1]": "not one JSON object",
    b'{"custom_id": "caf\xe9"}': "not valid Unicode",
    b'{"url": "/v1/completions", "body": {"prompt": "a"}}': "custom_id: it is required",
    b'{"custom_id": 7}': "custom_id: it must be a string",
    b'{"custom_id": "slow"}': "'slow' is already used on line 1",
    b'{"custom_id": "a", "url": "/v1/moderations", "body": {}}': "url: it must be",
    b'{"custom_id": "b", "method": "GET"}': "method: it must be POST",
    b'{"custom_id": "c", "url": "/v1/completions"}': "body: it is required",
    b'{"custom_id": "d", "url": "/v1/completions", "body": {"prompt": "a", "top_p": 3}}': "top_p: ",
    b'{"custom_id": "e", "url": "/v1/completions", "body": {"prompt": "a", "stream": true}}': "stream: ",
    b'{"custom_id": "f", "url": "/v1/completions", "body": {"prompt": "a", "model": "other"}}': "not served",
    b'{"custom_id": "g", "url": "/v1/completions", "body": {"prompt": "%b"}}' % (b"a" * 300): "context length",
    b'{"custom_id": "h", "body": "%b"}' % (b"a" * MOST_BODY_BYTES): "larger than the limit",
}


def line(custom_id, tokens=1, **fields):
    body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True}
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body} | fields
    return json.dumps(request, ensure_ascii=False).encode() + b"\n"


def read(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """A folder with the input and output of a real run, whose model has gone since."""
    folder = tmp_path_factory.mktemp("batch")
    (folder / "in").write_bytes(line("slow", 100) + b"\n" + b"\n".join(BAD_LINES) + b"\n" + line("chat", **CHAT))
    (folder / "model").symlink_to(tiny)
    words = "--input-file", "in", "--output-file", "out", "--model", "./model", "--max-model-len", 256
    with Service("run-batch", *words, "--return-tokens-as-token-ids", cwd=folder) as service:
        assert service.process.wait(120) == 0
        assert f"2 succeeded and {len(BAD_LINES)} failed" in service.log and "Traceback" not in service.log
    (folder / "model").unlink()
    return folder


@pytest.fixture
def again(finished, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, on copies of the finished files without the huge line.

    Gives the words of a refusal, or else the status.
    """
    lines = (finished / "in").read_bytes().splitlines(True)
    (tmp_path / "in").write_bytes(b"".join([*lines[:-2], b"\n", lines[-1]]))
    results = (finished / "out").read_bytes().splitlines(True)
    (tmp_path / "out").write_bytes(b"".join(results[:-2] + results[-1:]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cypris.cli.batch.configure_logging", lambda *_: None)

    def run(*words, model="./model"):
        monkeypatch.setattr("sys.argv", ["cypris", "run-batch", model, "-i", "in", "-o", "out", *words])
        with pytest.raises(SystemExit) as exit:
            main()
        words = capsys.readouterr().err
        return words if exit.value.code == 1 and "cypris run-batch: " in words else exit.value.code

    return run


def test_results_are_in_order_and_bad_lines_fail_alone(finished):
    slow, *failures, chat = read(finished / "out")
    assert (slow["custom_id"], slow["error"], slow["response"]["status_code"]) == ("slow", None, 200)
    assert Completion.construct(**slow["response"]["body"]).usage.completion_tokens == 100
    assert ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message.role == "assistant"
    assert chat["response"]["body"]["choices"][0]["logprobs"]["content"][0]["token"].startswith("token_id:")
    assert [each["custom_id"] for each in failures] == [None] * 6 + list("abcdefg") + [None]
    for number, (result, problem) in enumerate(zip(failures, BAD_LINES.values(), strict=True), 3):
        assert result["error"]["message"].startswith(f"line {number}: ") and problem in result["error"]["message"]
        assert result["response"]["status_code"] >= 400 and problem in result["response"]["body"]["error"]["message"]


def test_a_finished_batch_is_left_as_it_is(again, tmp_path):
    before = (tmp_path / "out").read_bytes()
    assert again() == 0
    assert (tmp_path / "out").read_bytes() == before
    first, second, *rest = before.splitlines(True)
    for cut in (1, 20, len(second) - 2):
        (tmp_path / "out").write_bytes(b"".join([*reversed(rest), first, second[:cut]]))
        assert again() == 0
        assert (tmp_path / "out").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_the_parsers_mark_results_only_when_they_are_given():
    assert model_digest(ModelConfig(model="m")) == hashlib.sha256(b"['m', 'm', None, None, None]").hexdigest()
    flags = [{}, {"tool_call_parser": "none"}, {"reasoning_parser": "none"}]
    assert len({model_digest(ModelConfig(model="m", **each)) for each in flags}) == 3


def test_failed_lines_are_tried_again_on_request(again, tmp_path, monkeypatch):
    before = (tmp_path / "out").read_bytes()
    monkeypatch.setattr("cypris.offline.engine.LocalEngine", lambda *_: sys.exit("the model is needed"))
    assert again("--retry-failed") == "the model is needed"
    assert (tmp_path / "out").read_bytes() == before


def test_results_survive_the_removal_of_bad_lines(again, tmp_path):
    slow, *_, chat = read(tmp_path / "out")
    (tmp_path / "in").write_bytes(line("chat", **CHAT) + line("slow", 100))
    assert again() == 0
    assert read(tmp_path / "out") == [chat, slow]


def test_other_files_are_never_touched(again, tmp_path):
    out = tmp_path / "out"
    results, requests = out.read_bytes(), (tmp_path / "in").read_bytes()
    (tmp_path / "link").hardlink_to(tmp_path / "in")
    assert "is the input file" in again("-o", "link", "--overwrite")
    assert "or another model," in again(model="./other")
    for flag in ("--revision", "--tokenizer", "--tokenizer-revision", "--chat-template"):
        assert "tokenizer or chat template" in again(flag, "other")
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in again()
    assert (out.read_bytes(), (tmp_path / "in").read_bytes()) == (results, requests)

    (tmp_path / "in").write_bytes(line("slow", 99))
    errors = b"".join(results.splitlines(True)[1:-1])
    for content in (results, errors, requests, b"my notes", b'{"id":"batch_req_1","custom_id":"slow","error":null}\n'):
        out.write_bytes(content)
        assert "out cannot be resumed" in again()
        assert out.read_bytes() == content
    (tmp_path / "in").write_bytes(b"{oops")
    assert again("--overwrite") == 1
    assert [result["error"]["line"] for result in read(out)] == [1]


def test_bad_paths_are_refused_before_the_model_loads(again, tmp_path):
    (tmp_path / "blank").write_text("\n \n")
    assert "absent: No such file" in again("-i", "absent")
    assert "absent/out: No such file" in again("-o", "absent/out")
    assert "Is a directory" in again("-o", ".")
    assert "blank holds no requests" in again("-i", "blank")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "in").write_bytes('{"a": "é\u2028🙂"}\r\n \t\r\n\r\n\ufeff{} \n{}'.encode(encoding))
    with (tmp_path / "in").open("rb") as file:
        assert list(numbered_lines(file)) == [(1, '{"a": "é\u2028🙂"}'.encode()), (4, b"{}"), (5, b"{}")]


def test_pipes():
    damaged = codecs.BOM_UTF16_LE + "{oops\n{}".encode("utf-16-le")[:-1]
    run = subprocess.run([*CYPRIS, "run-batch", "./absent", "-i", "-", "-o", "-"], input=damaged, capture_output=True)
    messages = [json.loads(text)["error"]["message"] for text in run.stdout.splitlines()]
    assert run.returncode == 1 and "line 1: it is not one JSON" in messages[0] and "not valid Unicode" in messages[1]


@pytest.mark.slow
def test_interrupted_runs_resume(tiny, tmp_path):
    names, out = [f"request-{number}" for number in range(120)], tmp_path / "out"
    (tmp_path / "in").write_bytes(b"".join(line(name, 20 + number % 7 * 10) for number, name in enumerate(names)))
    words, kept = ("run-batch", tiny, "-i", tmp_path / "in", "-o", out, "--max-num-seqs", 3), []
    endings = {
        130: Service.press_control_c,
        -signal.SIGKILL: lambda service: service.process.kill(),
        1: lambda service: service.running("cypris_engine")[0].kill(),
    }
    for status, end in endings.items():
        with Service(*words) as service:
            eventually(lambda: out.exists() and out.read_bytes().count(b"\n") >= len(kept) + 5, 120)  # noqa: B023
            tree = service.tree()
            end(service)
            assert_nothing_is_left(service, tree)
            assert service.process.returncode == status and "Traceback" not in service.log
            assert status != 1 or "the engine was killed by SIGKILL" in service.log
        out.write_bytes(out.read_bytes()[:-30])
        now = out.read_bytes().splitlines()[:-1]
        assert set(kept) < set(now)
        kept = now
    with Service(*words) as service:
        assert service.process.wait(120) == 0
    assert [(result["custom_id"], result["error"]) for result in read(out)] == [(name, None) for name in names]
    assert set(kept) < set(out.read_bytes().splitlines())


def test_options_that_were_once_ignored_do_not_keep_a_file_from_resuming():
    same = ModelConfig(model="m", task="generate", language_model_only=True, limit_mm_per_prompt={"image": 1})
    assert (
        model_digest(same) == model_digest(ModelConfig(model="m")) != model_digest(ModelConfig(model="m", task="embed"))
    )
