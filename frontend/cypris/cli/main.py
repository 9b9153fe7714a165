"""Picks the subcommand."""

import argparse
import sys
from collections.abc import Callable

from cypris import __version__
from cypris.cli.bench import bench
from cypris.cli.serve import Services
from cypris_proto.errors import StartupError

Command = Callable[[argparse.ArgumentParser, list[str]], int]

COMMANDS: dict[str, tuple[str, Command]] = {
    "run": ("Serve a model over HTTP.", Services(engine=True, frontends=True)),
    "serve": ("The same as run.", Services(engine=True, frontends=True)),
    "engine": ("Run only the engine, for frontends to connect to.", Services(engine=True, frontends=False)),
    "frontend": ("Run only HTTP frontends, for an engine elsewhere.", Services(engine=False, frontends=True)),
    "bench": ("Time any OpenAI-compatible server, or write a checkpoint to time.", bench),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="cypris",
        usage="%(prog)s COMMAND [options]",
        description="commands:\n" + "\n".join(f"  {name:<10}{text}" for name, (text, _) in COMMANDS.items()),
        epilog="cypris COMMAND --help lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=__version__)
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    description, command = COMMANDS[name]
    try:
        sys.exit(
            command(argparse.ArgumentParser(f"cypris {name}", None, description, allow_abbrev=False), sys.argv[2:])
        )
    except StartupError as error:
        sys.exit(f"cypris {name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
