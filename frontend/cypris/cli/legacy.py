"""Aphrodite's and vLLM's flags that decide nothing here. They stay out of the help."""

import argparse

from cypris_proto.errors import StartupError

# Accepted whatever their value, with the reason.
RETIRED_SWITCHES = {
    "--enable-chunked-prefill": "chunked prefill is always on",
    "--enable-prefix-caching": "prefix caching is always on",
    "--context-shift": "prefix caching is always on",
    "--use-v2-block-manager": "there is one block manager",
    "--disable-custom-all-reduce": "there is no custom all-reduce",
    "--disable-frontend-multiprocessing": "frontends are always processes of their own",
}
RETIRED = {**RETIRED_SWITCHES, "--swap-space": "preempted requests are computed again"}

# Features that this release lacks, with the one value that asks for nothing.
ABSENT = {
    ("--tensor-parallel-size", "-tp"): "1",
    ("--pipeline-parallel-size", "-pp"): "1",
    ("--data-parallel-size", "-dp"): "1",
    ("--distributed-executor-backend",): "mp",
    ("--kv-cache-dtype",): "auto",
    ("--cpu-offload-gb",): "0",
}


def add_legacy_flags(parser: argparse.ArgumentParser) -> None:
    for spellings in [*zip(RETIRED), *ABSENT]:
        parser.add_argument(*spellings, dest=spellings[0], help=argparse.SUPPRESS)


def check_legacy_flags(arguments: argparse.Namespace) -> str | None:
    """Refuses what would be silently lost. Returns a line to log about the retired flags that were given."""
    given = vars(arguments)
    for (flag, *_), neutral in ABSENT.items():
        if given.get(flag) is not None and given[flag].lower() not in (neutral, f"{neutral}.0"):
            raise StartupError(f"{flag} {given[flag]} is not supported by this release, only {flag} {neutral}")
    retired = [f"{flag} ({reason})" for flag, reason in RETIRED.items() if given.get(flag) is not None]
    return f"Ignoring {', '.join(retired)}." if retired else None
