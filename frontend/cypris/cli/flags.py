"""Derives flags and environment variables from the typed config, and reads them back into it."""

import argparse
import os
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
from msgspec import inspect

from cypris_proto.config import Options
from cypris_proto.errors import StartupError

Group = TypeVar("Group", bound=Options)

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
FIRST_PLEASE = "Give it first (a flag such as --api-keys takes every word that follows), or in the --config file."
SCALED = re.compile(r"(\d{1,20}(?:\.\d{0,20})?(?:[eE]\+?\d{1,2})?)([kKmM]?)", re.ASCII)
SCALES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
FLAG, VARIABLE, FILE = range(3)


class FileValue(str):
    """A flag's value that a configuration file gave. `source` is its file, line and key."""

    source: str

    def __new__(cls, word: str, source: str) -> Self:
        value = super().__new__(cls, word)
        value.source = source
        return value


class Given(NamedTuple):
    """An option's value, not yet parsed."""

    word: Any  # Text, or for a list several.
    source: str
    standing: int  # The lowest counts.

    @property
    def is_variable(self) -> bool:
        return self.standing == VARIABLE


@dataclass(frozen=True)
class Flag:
    field: str
    spellings: tuple[str, ...]
    variables: tuple[str, ...]
    variables_win: bool
    repeats: bool
    description: str
    kind: inspect.Type  # Without its "or None".
    annotation: Any
    default: Any

    @property
    def is_switch(self) -> bool:
        return isinstance(self.kind, inspect.BoolType)

    @property
    def is_list(self) -> bool:
        return isinstance(self.kind, inspect.VarTupleType)

    @property
    def choices(self) -> tuple[Any, ...]:
        return self.kind.values if isinstance(self.kind, inspect.LiteralType) else ()

    @property
    def placeholder(self) -> str:
        if self.choices:
            return "{" + ",".join(map(str, self.choices)) + "}"
        names = {inspect.BoolType: "BOOL", inspect.IntType: "N", inspect.FloatType: "X", inspect.DictType: "JSON"}
        return names.get(type(self.kind), "TEXT")

    @property
    def shown_default(self) -> str:
        if self.default in (None, False, "", (), msgspec.NODEFAULT):
            return ""
        return " ".join(self.default) if self.is_list else str(self.default)

    def parse(self, given: str | list[str], source: str) -> Any:
        value: Any = str(given) if isinstance(given, str) else given
        try:
            if self.is_list:
                value = [value] if isinstance(value, str) else value
                if len(value) == 1 and value[0].startswith("["):
                    value = msgspec.json.decode(value[0])
            elif isinstance(self.kind, inspect.DictType):
                value = msgspec.json.decode(value)
            elif self.is_switch:
                value = read_switch(value, source)
            elif self.choices:
                choices = {str(choice).replace("_", "-"): choice for choice in self.choices}
                if (spelled := value.lower().replace("_", "-")) not in choices:
                    raise StartupError(f"{source}: {value!r} is not one of {', '.join(map(str, self.choices))}")
                value = choices[spelled]
            elif isinstance(self.kind, inspect.FloatType):
                value = float(value)
            elif self.field == "max_model_len" and value.lower() in ("auto", "-1"):
                value = None
            elif isinstance(self.kind, inspect.IntType):
                value = _whole_number(value)
            return msgspec.convert(value, self.annotation)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise StartupError(f"{source}: {error}") from None


def read_switch(word: str, source: str) -> bool:
    if word.lower() not in BOOLEANS:
        raise StartupError(f"{source}: {word!r} is neither true nor false")
    return BOOLEANS[word.lower()]


def decode_json(word: str, source: str) -> Any:
    try:
        return msgspec.json.decode(str(word))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StartupError(f"{source}: {error}") from None


def _whole_number(word: str) -> int:
    if (scaled := SCALED.fullmatch(word)) and (number := Fraction(scaled[1]) * SCALES[scaled[2]]).denominator == 1:
        return int(number)
    try:
        return int(word.removesuffix(".0"))
    except ValueError:
        raise ValueError(f"{word[:40]!r} is not a whole number") from None


@cache
def flags_of(group: type[Options]) -> tuple[Flag, ...]:
    flags = []
    for field in msgspec.structs.fields(group):
        if isinstance(field.default, Options):  # A group within this one has a heading of its own.
            continue
        info = inspect.type_info(field.type)
        assert isinstance(info, inspect.Metadata) and info.extra and info.extra_json_schema, "use option()"
        flags.append(
            Flag(
                field=field.name,
                spellings=("--" + field.name.replace("_", "-"), *info.extra["aliases"]),
                variables=(f"CYPRIS_{field.name.upper()}", *info.extra["env"]),
                variables_win=info.extra["env_wins"],
                repeats=info.extra["repeats"],
                description=info.extra_json_schema["description"],
                kind=info.type.types[0] if isinstance(info.type, inspect.UnionType) else info.type,
                annotation=field.type,
                default=field.default,
            )
        )
    return tuple(flags)


def read_group(arguments: argparse.Namespace, group: type[Group]) -> Group:
    return build_group(group, find_given(arguments, group))


def find_given(arguments: argparse.Namespace, group: type[Options], *, environment: bool = True) -> dict[str, Given]:
    """By field, the value that counts: that of the flag, the environment or the file."""
    found = {}
    for flag in flags_of(group):
        offers = [Given(_variable(name), name, VARIABLE) for name in flag.variables if environment]
        if isinstance(word := getattr(arguments, flag.field), FileValue):
            offers.append(Given(word, word.source, FILE))
        else:
            offers.insert(len(offers) if flag.variables_win else 0, Given(word, flag.spellings[0], FLAG))
        if first := next((offer for offer in offers if offer.word is not None), None):
            found[flag.field] = first
    return found


def build_group(group: type[Group], given: dict[str, Given]) -> Group:
    values = {}
    for flag in flags_of(group):
        if each := given.get(flag.field):
            values[flag.field] = flag.parse(each.word, each.source)
        elif flag.default is msgspec.NODEFAULT:
            hint = f" {FIRST_PLEASE}" if flag.field == "model" else ""
            raise StartupError(f"{flag.spellings[0]} is required. {flag.description}{hint}")
    return group(**values)


def _variable(name: str) -> str | None:
    value = os.environ.get(name) or None
    # Kubernetes sets CYPRIS_PORT=tcp://... in every pod that can see a service named cypris.
    return None if name == "CYPRIS_PORT" and value and value.startswith("tcp://") else value
