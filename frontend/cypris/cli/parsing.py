"""From a command line's words, and the file that they name, to values that `flags` can read."""

import argparse
from collections.abc import Sequence
from typing import Any

from cypris.cli.engine_options import (
    ENGINE_GROUPS,
    FEATURE_FLAGS,
    add_feature_flags,
)
from cypris.cli.flags import BOOLEANS, Flag, flags_of, read_group
from cypris.cli.legacy import FOREIGN, add_legacy_flags
from cypris.spelling import did_you_mean
from cypris_proto.config import (
    FileConfig,
    HttpConfig,
    LinkConfig,
    LogConfig,
    ModelConfig,
    Options,
    ProbeConfig,
    ReplicaConfig,
    ServiceConfig,
)
from cypris_proto.errors import StartupError

RUN_GROUPS = (*ENGINE_GROUPS, HttpConfig, LinkConfig, ReplicaConfig, ServiceConfig, LogConfig)


class UsageError(StartupError):
    """Words that the command does not know. It exits with 2, as for argparse's own errors."""


def parse(parser: argparse.ArgumentParser, words: list[str], groups: Sequence[type[Options]]) -> argparse.Namespace:
    """Commands that start an engine or a frontend also take a file, and the flags of Aphrodite and vLLM."""
    has_model, starts_service = ModelConfig in groups, ModelConfig in groups or HttpConfig in groups
    parser.usage = parser.usage or f"%(prog)s {'MODEL ' if has_model else ''}[options]"
    parser.epilog = "Each option can also be set as CYPRIS_<NAME> in the environment."
    takes_file = starts_service or ProbeConfig in groups
    groups = [FileConfig, *groups] if takes_file else groups
    flags = [flag for group in groups for flag in flags_of(group)]
    switches = {spelling for flag in flags if flag.is_switch for spelling in flag.spellings}
    for group in groups:
        _add_flags(parser, group)
    if has_model:
        parser.add_argument("positional_model", nargs="?", help=argparse.SUPPRESS)
    if starts_service:
        add_legacy_flags(parser, has_model=has_model)
        switches |= {flag.spelling for flag in FOREIGN if flag.is_switch}
    if starts_service and not has_model:
        add_feature_flags(parser)
        switches |= {flag.spellings[0] for flag in FEATURE_FLAGS if flag.is_switch}
    arguments, strays = parser.parse_known_args(_normalize(words, switches))
    if strays:
        raise _explain_strays(strays, flags)
    if has_model and arguments.positional_model is not None:
        if arguments.model not in (None, arguments.positional_model):
            raise StartupError(f"two models were given: {arguments.positional_model} and {arguments.model}")
        arguments.model = arguments.positional_model
    if takes_file:
        _fill_from_file(arguments, [flag for flag in flags if flag.field != "config"])
    return arguments


def _explain_strays(strays: list[str], flags: list[Flag]) -> UsageError:
    """Never with a flag's value, which may be a key."""
    if not (name := next((word.partition("=")[0] for word in strays if word.startswith("-")), None)):
        return UsageError(f"{strays[0]!r} belongs to no flag")
    if any(name in flag.spellings for flag in run_flags()):
        return UsageError(f"{name} is a flag of cypris run, but not of this command")
    known = [*(flag.spelling for flag in FOREIGN), *(spelling for flag in flags for spelling in flag.spellings)]
    return UsageError(f"there is no flag {name!r}{did_you_mean(name, known)}")


def _fill_from_file(arguments: argparse.Namespace, flags: list[Flag]) -> None:
    """One file serves all commands: each passes over those of run's options that it does not have."""
    path = read_group(arguments, FileConfig).config
    del arguments.config
    if path:
        from cypris.cli.config_file import ConfigFile

        for place, value in ConfigFile.at(path, [*run_flags(), *flags]).values.items():
            if place in arguments and getattr(arguments, place) is None:
                setattr(arguments, place, value)


def run_flags() -> list[Flag]:
    return [flag for group in RUN_GROUPS for flag in flags_of(group)]


def _add_flags(parser: argparse.ArgumentParser, group: type[Options]) -> None:
    section = parser.add_argument_group(group.__doc__)
    for flag in flags_of(group):
        text = flag.description + (f" Default: {flag.shown_default}." if flag.shown_default else "")
        count: dict[str, Any] = {"nargs": "?"} if flag.is_switch else {}
        if flag.is_list:
            count = {"action": "append"} if flag.repeats else {"nargs": "+", "action": "extend"}
        section.add_argument(*flag.spellings, metavar=flag.placeholder, help=text.replace("%", "%%"), **count)


def _normalize(words: list[str], switches: set[str]) -> list[str]:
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
