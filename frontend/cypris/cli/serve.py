"""`cypris run`, `yaml`, `engine` and `frontend`: the same supervisor over different services."""

import argparse
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from cypris.cli.engine_options import (
    ENGINE_GROUPS,
    FEATURE_FLAGS,
    add_feature_flags,
    pass_over_engine_flags,
    read_engine_options,
    read_replicas,
)
from cypris.cli.flags import FileValue, Flag, flags_of, read_group
from cypris.cli.legacy import FOREIGN, add_legacy_flags
from cypris.cli.words import add_flags, normalize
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
from cypris_proto.logs import configure_logging

RUN_GROUPS = (*ENGINE_GROUPS, HttpConfig, LinkConfig, ReplicaConfig, ServiceConfig, LogConfig)

log = logging.getLogger(__name__)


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
        add_flags(parser, group)
    if has_model:
        parser.add_argument("positional_model", nargs="?", help=argparse.SUPPRESS)
    if starts_service:
        add_legacy_flags(parser, has_model=has_model)
        switches |= {flag.spelling for flag in FOREIGN if flag.is_switch}
    if starts_service and not has_model:
        add_feature_flags(parser)
        switches |= {flag.spellings[0] for flag in FEATURE_FLAGS if flag.is_switch}
    arguments, strays = parser.parse_known_args(normalize(words, switches))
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


@dataclass(frozen=True)
class Services:
    engine: bool
    frontends: bool

    def __call__(self, parser: argparse.ArgumentParser, words: list[str]) -> int:
        absent = (*(() if self.engine else ENGINE_GROUPS), *(() if self.frontends else (HttpConfig,)))
        arguments = parse(parser, words, [group for group in RUN_GROUPS if group not in absent])
        from cypris.supervisor.services import Deployment

        logs, link = read_group(arguments, LogConfig), read_group(arguments, LinkConfig)
        configure_logging("cypris", logs)
        if not self.engine:
            pass_over_engine_flags(arguments)
            if arguments.engine_name and not isinstance(arguments.engine_name, FileValue):
                raise StartupError("--engine-name is a flag of cypris engine, whose frontends follow it")
        configs = read_engine_options(arguments) if self.engine else None
        http = read_group(arguments, HttpConfig) if self.frontends else None
        if http and not http.api_keys and os.environ.get("VLLM_API_KEY"):
            log.warning("VLLM_API_KEY is not read, so the server needs no key. Set CYPRIS_API_KEY to require one.")
        if http and http.admin_key in http.api_keys:
            log.warning("--admin-key is also one of --api-keys, so all who have that key may load and unload models.")
        return Deployment(
            configs, http, link, read_replicas(arguments), read_group(arguments, ServiceConfig), logs
        ).run()


def run_from_file(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.usage = "%(prog)s FILE [options]"
    if words[:1] not in (["-h"], ["--help"]):
        if not words or words[0].startswith("-"):
            raise StartupError("give the file first, as in: cypris yaml config.yaml --port 8000")
        words = ["--config", *words]
    return Services(engine=True, frontends=True)(parser, words)
