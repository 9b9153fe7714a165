"""`cypris run`, `engine` and `frontend`: the same supervisor over different services."""

import argparse
import logging
from dataclasses import dataclass

from cypris.cli.flags import add_flags, flags_of, normalize, read_group
from cypris.cli.legacy import RETIRED_SWITCHES, add_legacy_flags, check_legacy_flags
from cypris_proto.config import EngineConfig, HttpConfig, LinkConfig, LogConfig, ModelConfig, Options
from cypris_proto.errors import StartupError
from cypris_proto.launch import EngineLaunch, FrontendLaunch
from cypris_proto.process import configure_logging

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    engine: bool
    frontends: bool

    @property
    def groups(self) -> list[type[Options]]:
        engine: list[type[Options]] = [ModelConfig, EngineConfig] if self.engine else []
        frontends: list[type[Options]] = [HttpConfig] if self.frontends else []
        return [*engine, *frontends, LinkConfig, LogConfig]

    def parse(self, parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
        parser.usage = f"%(prog)s {'MODEL ' if self.engine else ''}[options]"
        parser.epilog = "Each option can also be set as CYPRIS_<NAME> in the environment."
        for group in self.groups:
            add_flags(parser, group)
        if self.engine:
            parser.add_argument("positional_model", nargs="?", help=argparse.SUPPRESS)
            add_legacy_flags(parser)
        switches = {flag.spellings[0] for group in self.groups for flag in flags_of(group) if flag.is_switch}
        arguments = parser.parse_args(normalize(words, switches | set(RETIRED_SWITCHES)))
        if self.engine and arguments.positional_model is not None:
            if arguments.model not in (None, arguments.positional_model):
                raise StartupError(f"two models were given: {arguments.positional_model} and {arguments.model}")
            arguments.model = arguments.positional_model
        return arguments

    def __call__(self, parser: argparse.ArgumentParser, words: list[str]) -> int:
        arguments = self.parse(parser, words)
        from cypris.supervisor import bind_listener, supervise
        from cypris_proto.zmq_link import named_endpoint, remove_temporary_folder, temporary_endpoint

        level, link = read_group(arguments, LogConfig).logging_level, read_group(arguments, LinkConfig)
        configure_logging("cypris", level)
        if notice := check_legacy_flags(arguments):
            log.info("%s", notice)
        configs = (read_group(arguments, ModelConfig), read_group(arguments, EngineConfig)) if self.engine else None
        http = read_group(arguments, HttpConfig) if self.frontends else None
        listener = bind_listener(http).detach() if http else -1

        private = self.engine and self.frontends and link.engine is None
        endpoint = temporary_endpoint() if private else named_endpoint(link.engine, link.engine_key)
        if not self.engine:
            log.info("Waiting for the engine at %s.", endpoint.address)
        try:
            return supervise(
                EngineLaunch(level, *configs, endpoint) if configs else None,
                FrontendLaunch(level, http, endpoint, listener) if http else None,
            )
        finally:
            remove_temporary_folder(endpoint)  # The engine does this too, unless it was killed.
