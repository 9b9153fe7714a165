"""Derives flags and environment variables from the typed config, and reads them back into it."""

import argparse
import os
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from cypris_proto.config import Options
from cypris_proto.errors import StartupError

Group = TypeVar("Group", bound=Options)

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
FIRST_PLEASE = "Give it first: a flag such as --api-keys takes every word that follows."


@dataclass(frozen=True)
class Flag:
    field: str
    spellings: tuple[str, ...]
    variables: tuple[str, ...]
    variables_win: bool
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
    def placeholder(self) -> str:
        if isinstance(self.kind, inspect.LiteralType):
            return "{" + ",".join(map(str, self.kind.values)) + "}"
        names = {inspect.BoolType: "BOOL", inspect.IntType: "N", inspect.FloatType: "X", inspect.DictType: "JSON"}
        return names.get(type(self.kind), "TEXT")

    @property
    def shown_default(self) -> str:
        if self.default in (None, False, "", (), msgspec.NODEFAULT):
            return ""
        return " ".join(self.default) if self.is_list else str(self.default)

    def parse(self, given: str | list[str], source: str) -> Any:
        value: Any = given
        try:
            if self.is_list:
                value = [given] if isinstance(given, str) else given
                if len(value) == 1 and value[0].startswith("["):
                    value = msgspec.json.decode(value[0])
            elif isinstance(self.kind, inspect.DictType):
                value = msgspec.json.decode(value)
            elif self.is_switch:
                value = BOOLEANS.get(value.lower(), value)
            elif isinstance(self.kind, inspect.LiteralType):
                choices = {str(choice).replace("_", "-"): choice for choice in self.kind.values}
                if (spelled := value.lower().replace("_", "-")) not in choices:
                    raise StartupError(f"{source}: {value!r} is not one of {', '.join(map(str, self.kind.values))}")
                value = choices[spelled]
            elif isinstance(self.kind, inspect.FloatType):
                value = float(value)
            elif isinstance(self.kind, inspect.IntType):
                value = int(value)
            return msgspec.convert(value, self.annotation)
        except (ValueError, msgspec.DecodeError) as error:
            raise StartupError(f"{source}: {error}") from None


def flags_of(group: type[Options]) -> list[Flag]:
    flags = []
    for field in msgspec.structs.fields(group):
        info = inspect.type_info(field.type)
        assert isinstance(info, inspect.Metadata) and info.extra and info.extra_json_schema, "use option()"
        flags.append(
            Flag(
                field=field.name,
                spellings=("--" + field.name.replace("_", "-"), *info.extra["aliases"]),
                variables=(f"CYPRIS_{field.name.upper()}", *info.extra["env"]),
                variables_win=info.extra["env_wins"],
                description=info.extra_json_schema["description"],
                kind=info.type.types[0] if isinstance(info.type, inspect.UnionType) else info.type,
                annotation=field.type,
                default=field.default,
            )
        )
    return flags


def add_flags(parser: argparse.ArgumentParser, group: type[Options]) -> None:
    section = parser.add_argument_group(group.__doc__)
    for flag in flags_of(group):
        text = flag.description + (f" Default: {flag.shown_default}." if flag.shown_default else "")
        count: dict[str, Any] = {"nargs": "?"} if flag.is_switch else {}
        if flag.is_list:
            count = {"nargs": "+", "action": "extend"}
        section.add_argument(*flag.spellings, metavar=flag.placeholder, help=text.replace("%", "%%"), **count)


def read_group(arguments: argparse.Namespace, group: type[Group]) -> Group:
    values = {}
    for flag in flags_of(group):
        from_flag = [(getattr(arguments, flag.field), flag.spellings[0])]
        from_variables = [(_variable(name), name) for name in flag.variables]
        for given, source in from_variables + from_flag if flag.variables_win else from_flag + from_variables:
            if given is not None:
                values[flag.field] = flag.parse(given, source)
                break
        else:
            if flag.default is msgspec.NODEFAULT:
                raise StartupError(f"{flag.spellings[0]} is required. {flag.description} {FIRST_PLEASE}")
    return group(**values)


def normalize(words: list[str], switches: set[str]) -> list[str]:
    """In a flag, _ equals -. A switch takes the next word only if that is a boolean, and not, say, the model."""
    normal, rest = [], list(reversed(words))
    while rest:
        word = rest.pop()
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            word = name.replace("_", "-") + equals + value
        if word in switches:
            word += "=" + (rest.pop() if rest and rest[-1].lower() in BOOLEANS else "true")
        normal.append(word)
    return normal


def _variable(name: str) -> str | None:
    value = os.environ.get(name) or None
    # Kubernetes sets CYPRIS_PORT=tcp://... in every pod that can see a service named cypris.
    return None if name == "CYPRIS_PORT" and value and value.startswith("tcp://") else value
