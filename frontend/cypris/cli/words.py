"""Tells argparse of the flags, and puts a command line's words into the form that it reads."""

import argparse
from typing import Any

from cypris.cli.flags import BOOLEANS, flags_of
from cypris_proto.config import Options


def add_flags(parser: argparse.ArgumentParser, group: type[Options]) -> None:
    section = parser.add_argument_group(group.__doc__)
    for flag in flags_of(group):
        text = flag.description + (f" Default: {flag.shown_default}." if flag.shown_default else "")
        count: dict[str, Any] = {"nargs": "?"} if flag.is_switch else {}
        if flag.is_list:
            count = {"action": "append"} if flag.repeats else {"nargs": "+", "action": "extend"}
        section.add_argument(*flag.spellings, metavar=flag.placeholder, help=text.replace("%", "%%"), **count)


def normalize(words: list[str], switches: set[str]) -> list[str]:
    """In a flag, _ equals -. A switch takes the next word only if that is a boolean, and not, say, the model."""
    normal, rest = [], list(reversed(words))
    while rest:
        word = rest.pop()
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            word = name.replace("_", "-") + equals + value
        if word.startswith("--no-") and (switch := "--" + word.removeprefix("--no-")) in switches:
            word = switch + "=false"
        elif word in switches:
            word += "=" + (rest.pop() if rest and rest[-1].lower() in BOOLEANS else "true")
        normal.append(word)
    return normal
