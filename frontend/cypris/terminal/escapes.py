"""Keeps text from a model, a server or a file from commanding the terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and line feed.


def printable(text: str) -> str:
    """Control characters are spelled out. A carriage return is dropped, since it mostly just ends a line."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))
