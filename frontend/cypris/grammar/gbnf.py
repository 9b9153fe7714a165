"""Restates llama.cpp's GBNF in Lark.

A rule that leads to no recursion becomes a terminal, which is fast. If the root is one, the language is exactly GBNF's.
llguidance's own converter stops short of the root, and misreads `.` and \\u escapes.
"""

import contextlib
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from cypris.errors import BadRequestError
from cypris.grammar.constraint import literal

_GAP = r"(?:\s|#[^\n]*+)*+"
_HEAD = r"(?P<head>[\w-]++)\s*+::="
_WORD = re.compile(
    rf"(?:{_HEAD}|(?P<name>[\w-]++)|(?P<token><[^<>\s]++>)|(?P<sign>[()|])|(?P<any>\.)"
    r'|"(?P<text>(?:\\.|[^"\\])*+)"|\[(?P<set>(?:\\.|[^\]\\])*+)\]'
    rf"|(?P<count>[*+?]|\{{\s*+\d++\s*+(?:,\s*+\d*+\s*+)?\}})){_GAP}",
    re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class _Word(NamedTuple):
    kind: str  # A group of _WORD.
    text: str


def is_gbnf(source: str) -> bool:
    return bool(re.match(_GAP + _HEAD, source))


def gbnf_as_lark(source: str, field: str) -> str:
    try:
        rules = _read_rules(source)
        names = _lark_names(rules)
        lines = [f"{names[name]}: {_expression(words, names)}" for name, words in rules.items()]
    except ValueError as error:
        raise BadRequestError(field, f"as GBNF, {str(error)[:200]}") from None
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(source: str) -> dict[str, list[_Word]]:
    rules: dict[str, list[_Word]] = {}
    for word in _words(source):
        if word.kind == "head":
            rules[word.text] = body = []
        else:
            body.append(word)
    return rules


def _words(source: str) -> Iterator[_Word]:
    at = re.match(_GAP, source).end()  # type: ignore[union-attr]  # It can be empty.
    while at < len(source):
        if not (match := _WORD.match(source, at)) or not match.lastgroup:
            line = source.count("\n", 0, at) + 1
            raise ValueError(f"line {line} cannot be read from {source[at : at + 20]!r} on")
        yield _Word(match.lastgroup, match[match.lastgroup])
        at = match.end()


def _lark_names(rules: dict[str, list[_Word]]) -> dict[str, str]:
    """Capitals make a terminal."""
    uses = {name: {word.text for word in words if word.kind == "name"} for name, words in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule {min(missing)!r}")
    order, names = TopologicalSorter(uses), {name: f"r{number}" for number, name in enumerate(rules)}
    with contextlib.suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            if not any(word.kind == "token" for word in rules[name]):
                names[name] = names[name].upper()
                order.done(name)
    return names


def _expression(words: list[_Word], names: dict[str, str]) -> str:
    parts, starts_option = [], True
    for kind, text in [*words, _Word("sign", "")]:
        if starts_option and kind == "sign" and text != "(":
            parts.append('""')
        starts_option = kind == "sign" and text != ")"
        parts.append(names[text] if kind == "name" else _translate(kind, text))
    return " ".join(parts)


def _translate(kind: str, text: str) -> str:
    match kind:
        case "text":
            return literal("".join(map(_character, _CHARACTER.findall(text))))
        case "set":
            return _set(text)
        case "any":
            return "/(?s:.)/"
    return "".join(text.split())


def _set(text: str) -> str:
    members, written, at = [], _CHARACTER.findall(text.removeprefix("^")), 0
    while at < len(written):
        length = 3 if at + 2 < len(written) and written[at + 1] == "-" else 1
        members.append("-".join(rf"\x{{{ord(_character(each)):x}}}" for each in written[at : at + length : 2]))
        at += length
    return f"/[{'^' * text.startswith('^')}{''.join(members)}]/"


def _character(written: str) -> str:
    if len(written) > 2:
        if (code := int(written[2:], 16)) > 0x10FFFF or 0xD800 <= code < 0xE000:
            raise ValueError(f"{written} is no character")
        return chr(code)
    if len(written) == 2 and written[1].isalnum() and written[1] not in _ESCAPES:
        raise ValueError(f"{written} is no escape")
    return _ESCAPES.get(written[1:], written[-1])
