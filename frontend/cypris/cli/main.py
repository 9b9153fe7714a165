"""Picks the subcommand."""

import argparse
import logging
import sys
from collections.abc import Callable

from cypris import __version__
from cypris.cli.batch import run_batch
from cypris.cli.bench import bench
from cypris.cli.clients import chat, complete
from cypris.cli.parsing import UsageError
from cypris.cli.plan import plan
from cypris.cli.probe import probe
from cypris.cli.serve import Services, run_from_file
from cypris.spelling import did_you_mean
from cypris_proto.errors import StartupError
from cypris_proto.logs import log_config

Command = Callable[[argparse.ArgumentParser, list[str]], int]

COMMANDS: dict[str, tuple[str, Command]] = {
    "run": ("Serve a model over HTTP.", Services(engine=True, frontends=True)),
    "serve": ("The same as run.", Services(engine=True, frontends=True)),
    "yaml": ("The same as run --config.", run_from_file),
    "engine": ("Run only the engine, for frontends to connect to.", Services(engine=True, frontends=False)),
    "frontend": ("Run only HTTP frontends, for an engine elsewhere.", Services(engine=False, frontends=True)),
    "probe": ("Exit with 0 if an engine answers, or with --ready if it serves.", probe),
    "run-batch": ("Answer a file of requests in OpenAI's batch format, without a server.", run_batch),
    "chat": ("Chat with a running server.", chat),
    "complete": ("Have a running server continue texts.", complete),
    "plan": ("Show what run would take of memory, with no GPU and no weights. Exits with 1 if too much.", plan),
    "bench": ("Time any OpenAI-compatible server, or write a checkpoint to time.", bench),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="cypris",
        usage="%(prog)s COMMAND [options]",
        description="commands:\n" + "\n".join(f"  {name:<11}{text}" for name, (text, _) in COMMANDS.items()),
        epilog="cypris COMMAND --help lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=__version__)
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    if name not in COMMANDS:
        parser.error(f"there is no command {name!r}{did_you_mean(name, COMMANDS) or ': see cypris --help'}")
    description, command = COMMANDS[name]
    try:
        sys.exit(
            command(argparse.ArgumentParser(f"cypris {name}", None, description, allow_abbrev=False), sys.argv[2:])
        )
    except StartupError as error:
        if log_config().log_format == "json":
            logging.getLogger(__name__).error("%s", error)
        else:
            print(f"cypris {name}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
