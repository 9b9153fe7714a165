"""Reads --chat-template, which is a file, Jinja text or a URL."""

import contextlib
import os
import queue
import re
import threading

from cypris_proto.errors import StartupError
from cypris_proto.text_files import decode_text, read_text
from cypris_workers.checkpoint.json_files import parse_json

MOST_BYTES = 2**20
MOST_SECONDS = 15
HTML = re.compile(r"\s*(<!--.*?-->\s*)?<(!doctype html|html[\s>])", re.IGNORECASE | re.DOTALL)


def given_template(value: str) -> str:
    if os.path.exists(path := os.path.expanduser(value)):
        return _template_in(read_text(path, MOST_BYTES), path)
    if _is_jinja(value):
        return value
    if not value.lower().startswith(("http://", "https://")):
        raise StartupError(f"--chat-template {value!r} is neither a file, an http(s) URL nor Jinja text")
    if "@" in re.split("[/?#]", value)[2]:
        raise StartupError("--chat-template: a URL with a password is not read: download the file, and give its path")
    name = re.split("[?#]", value)[0]  # The query may hold a token.
    if not _is_jinja(template := _template_in(decode_text(_download(value, name), name, MOST_BYTES), name)):
        raise StartupError(f"{name} holds no Jinja template")
    return template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template_in(text: str, name: str) -> str:
    """The text itself, unless it is a tokenizer_config.json."""
    if HTML.match(text):
        remedy = "put /raw/ in place of /blob/" if "/blob/" in name else "give the raw file"
        raise StartupError(f"{name} is a web page, not a chat template: {remedy}")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(settings := parse_json(text), dict):
            if template := named_template(settings.get("chat_template")):
                return template
            raise StartupError(f"{name} is JSON without a chat_template")
    return text


def named_template(entry: object, name: str = "default") -> str | None:
    """From a chat_template in JSON, which may be a list of named ones."""
    if isinstance(entry, list):
        named = [each for each in entry if isinstance(each, dict) and each.get("name") == name]
        return named_template(named[0].get("template")) if named else None
    return entry if isinstance(entry, str) and name == "default" else None


def _download(url: str, name: str) -> bytes:
    """On a thread, since a socket's timeout does not stop a server that keeps sending a little."""
    import urllib.request

    outcomes: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

    def fetch() -> None:
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "cypris"})
            with urllib.request.urlopen(request, timeout=2 * MOST_SECONDS) as reply:
                body = reply.read(MOST_BYTES + 1)
                is_cut = reply.length and len(body) <= MOST_BYTES
            outcomes.put(OSError("the reply was cut short") if is_cut else body)
        except Exception as error:  # Sockets, TLS and HTTP each have their own.
            outcomes.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=MOST_SECONDS)
    except queue.Empty:
        outcome = TimeoutError(f"it took more than {MOST_SECONDS} s")
    if isinstance(outcome, bytes):
        return outcome
    cause = str(outcome).replace(url.removeprefix(name) or name, "")
    raise StartupError(f"cannot download --chat-template {name}: {cause}")
