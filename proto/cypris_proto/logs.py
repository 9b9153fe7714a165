"""How every process writes its log."""

import io
import json
import logging
import os
import sys
import threading
import time
import traceback
from datetime import UTC, datetime
from types import TracebackType
from typing import TextIO

from cypris_proto.config import LogConfig

FLOOD_LINES, FLOOD_SECONDS = 20, 10.0

_OUR_PACKAGES = ("__main__", "cypris", "cypris_engine", "cypris_workers", "cypris_proto")
_RECORD_START = '{"time": '
_USUAL_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}

log = logging.getLogger(__name__)
_config = LogConfig()


def configure_logging(name: str, config: LogConfig) -> None:
    """Our own loggers speak at its level; libraries only warn. In JSON, a record's `extra` gives more fields."""
    global _config
    _config, handler = config, logging.StreamHandler()
    if config.log_format == "json":
        handler.setFormatter(_JsonFormatter(name))
        _take_over_standard_error()
    else:
        handler.setFormatter(_TextFormatter(f"%(asctime)s %(levelname)-7s {name:<8} %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(config.logging_level.upper())


def log_config() -> LogConfig:
    """This process's own, for its helpers, and for whatever else would draw on standard error."""
    return _config


def frames_of(error: BaseException) -> str:
    """A traceback without the exceptions' text, which may quote a prompt. It goes in `extra`, as "exception"."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return "\n".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(each.__traceback__))}"
        f"{type(each).__qualname__} (its text is logged with --logging-level debug)"
        for each in reversed(chain)
    )


class FloodFilter(logging.Filter):
    """Lets so many lines of a kind through in a while. The next one that passes says how many were left out."""

    def __init__(self, attribute: str) -> None:
        """The `attribute` tells the kinds apart, and has few values."""
        super().__init__()
        self._attribute, self._windows = attribute, dict[object, tuple[float, int]]()

    def filter(self, record: logging.LogRecord) -> bool:
        kind, now = getattr(record, self._attribute), time.monotonic()
        began, count = self._windows.get(kind, (now, 0))
        if now - began >= FLOOD_SECONDS:
            if (left_out := count - FLOOD_LINES) > 0:
                record.msg, record.left_out = f"{record.msg} ({left_out} such lines were left out)", left_out
            began, count = now, 0
        self._windows[kind] = began, count + 1
        return count < FLOOD_LINES


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(filter(None, [super().format(record), getattr(record, "exception", None)]))


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        extra = {name: value for name, value in vars(record).items() if name not in _USUAL_ATTRIBUTES}
        return json.dumps(line | {name: value for name, value in extra.items() if name not in line}, default=str)


def _take_over_standard_error() -> None:
    """What Python and the libraries would write there by themselves goes through the log, or nowhere."""
    if isinstance(sys.stderr, _LoggedStream):
        return
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda hook: _log_uncaught(hook.exc_type, hook.exc_value, hook.exc_traceback)
    sys.unraisablehook = lambda hook: _log_uncaught(hook.exc_type, hook.exc_value, hook.exc_traceback)
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")
    sys.stderr = _LoggedStream(sys.stderr)


class _LoggedStream(io.TextIOBase):
    """Makes a record of each line, as of a library with a handler of its own. Other processes' records pass."""

    def __init__(self, real: TextIO) -> None:
        self._real, self._thread = real, threading.local()

    def fileno(self) -> int:
        return self._real.fileno()

    def write(self, text: str) -> int:
        *lines, rest = (getattr(self._thread, "rest", "") + text).split("\n")
        self._thread.rest = rest.rpartition("\r")[2]  # What is drawn over is never seen.
        for line in filter(str.strip, lines):
            if line.startswith(_RECORD_START):
                print(line + "\n", end="", file=self._real, flush=True)
            elif not getattr(self._thread, "is_logging", False):  # The handler's own failure comes here too.
                self._thread.is_logging = True
                logging.getLogger("stderr").warning("%s", line)
                self._thread.is_logging = False
        return len(text)


def _log_uncaught(kind: type[BaseException], error: BaseException | None, _: TracebackType | None) -> None:
    if kind is not SystemExit:
        log.error("Uncaught %s.", kind.__name__, exc_info=error)
