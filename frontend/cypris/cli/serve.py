"""`cypris run`, `yaml`, `engine` and `frontend`: the same supervisor over different services."""

import argparse
import logging
import os
from dataclasses import dataclass

from cypris.cli.engine_options import (
    ENGINE_GROUPS,
    pass_over_engine_flags,
    read_engine_options,
    read_replicas,
)
from cypris.cli.flags import FileValue, read_group
from cypris.cli.parsing import RUN_GROUPS, parse
from cypris_proto.config import (
    HttpConfig,
    LinkConfig,
    LogConfig,
    ServiceConfig,
)
from cypris_proto.errors import StartupError
from cypris_proto.logs import configure_logging

log = logging.getLogger(__name__)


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
        replicas, service = read_replicas(arguments), read_group(arguments, ServiceConfig)
        return Deployment(configs, http, link, replicas, service, logs).run()


def run_from_file(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.usage = "%(prog)s FILE [options]"
    if words[:1] not in (["-h"], ["--help"]):
        if not words or words[0].startswith("-"):
            raise StartupError("give the file first, as in: cypris yaml config.yaml --port 8000")
        words = ["--config", *words]
    return Services(engine=True, frontends=True)(parser, words)
