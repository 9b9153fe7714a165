import json
import subprocess
import sys
from datetime import datetime

PROGRAM = r"""
import logging, sys, threading, warnings
from cypris_proto.config import LogConfig
from cypris_proto.logs import configure_logging, frames_of

configure_logging("worker 1", LogConfig(log_format=sys.argv[1]))
log = logging.getLogger("cypris.part")
log.info("two\nlines \udc80", extra={"request_id": "abc", "output_tokens": 3, "level": "forged"})
log.debug("unheard")
try:
    {}["key"]
except KeyError as error:
    log.error("framed", extra={"exception": frames_of(error)})
warnings.warn("warned")
print("a bar\rprinted", file=sys.stderr)
print('{"time": "2030-01-01T00:00:00+00:00", "process": "worker 2"}', file=sys.stderr)
(thread := threading.Thread(target=lambda: 1 / 0)).start()
thread.join()
raise ValueError("the end")
"""


def written(log_format):
    return subprocess.run([sys.executable, "-c", PROGRAM, log_format], capture_output=True, text=True).stderr


def test_in_json_all_that_python_writes_is_one_object_a_line():
    first, framed, warned, printed, passed, *uncaught = lines = list(map(json.loads, written("json").splitlines()))
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    expected = {"level": "info", "process": "worker 1", "request_id": "abc", "output_tokens": 3}
    assert expected.items() <= first.items() and first["message"] == "two\nlines \udc80"
    assert "\nKeyError (" in framed["exception"]
    assert (warned["level"], "UserWarning: warned" in warned["message"]) == ("warning", True)
    assert (printed["message"], passed["process"]) == ("printed", "worker 2")
    ends = [line["exception"].splitlines()[-1] for line in uncaught]
    assert ends == ["ZeroDivisionError: division by zero", "ValueError: the end"]


def test_in_text_frames_follow_their_line():
    assert "ERROR   worker 1 framed\nTraceback (most recent call last):\n" in written("text")
