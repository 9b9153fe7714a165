"""Writes docs/options.md from the typed config: `make options-page`."""

from itertools import groupby

from cypris.cli.flags import Flag, flags_of
from cypris.cli.legacy import FOREIGN, Foreign
from cypris.cli.parsing import RUN_GROUPS
from cypris_proto.config import BatchConfig, ChatConfig, ClientConfig, FileConfig, PlanConfig, ProbeConfig

INTRODUCTION = """\
# Options

<!-- Written by `make options-page`. To change it, change proto/cypris_proto/config/. -->

Every command below takes a configuration file, and any section that is marked as only for it.

| Command | Also takes the sections |
|---|---|
| `cypris run MODEL`, `cypris plan MODEL` | From "Model" to "Logging" |
| `cypris engine MODEL` | The same, without "HTTP" |
| `cypris frontend` | From "HTTP" to "Logging" |
| `cypris probe` | "Link between frontends and engine" |
| `cypris run-batch MODEL`, `LLM(...)` | From "Model" to "Speculative decoding", "Replicas and restarts" and "Logging" |

The last two have one replica, and take `--allowed-media-domains` too.

In a flag, `_` equals `-`. A switch may be followed by `true` or `false`, and `--no-NAME` turns it off. A list is
several words, or one JSON array.
Each option can also be set in the environment, as `CYPRIS_` and its name in capitals: `CYPRIS_MAX_MODEL_LEN=8192`.
A flag beats its variable, which beats the file. The exceptions are `--api-keys` and `--admin-key`, whose
variables beat the flag.
"""
RETIRED_HEADING = """\
## Flags of Aphrodite and vLLM

These are accepted, with a log line, and change nothing.

| Flags | Why |
|---|---|"""
ABSENT_HEADING = """
These are refused, unless they are off or have a value that is shown.

| Flags | Note |
|---|---|"""


def options_page() -> str:
    lines = [INTRODUCTION]
    for group in (FileConfig, *RUN_GROUPS, PlanConfig, ProbeConfig, BatchConfig, ClientConfig, ChatConfig):
        lines += [f"## {group.__doc__}\n", "| Flag | Default | Meaning |\n|---|---|---|"]
        lines += [*map(_row, flags_of(group)), ""]
    lines += [RETIRED_HEADING, *_foreign_rows([flag for flag in FOREIGN if flag.is_retired])]
    lines += [ABSENT_HEADING, *_foreign_rows([flag for flag in FOREIGN if not flag.is_retired])]
    return "\n".join(lines)


def _foreign_rows(flags: list[Foreign]) -> list[str]:
    rows = []
    for reason, alike in groupby(flags, lambda flag: flag.reason):
        names = [f"`{flag.spelling} {' or '.join(flag.harmless)}".strip() + "`" for flag in alike]
        rows.append(f"| {', '.join(names)} | {reason} |")
    return rows


def _row(flag: Flag) -> str:
    """Choices go with the meaning, where a long list can wrap."""
    value, meaning = flag.placeholder, flag.description
    if flag.choices:
        value = "N" if isinstance(flag.choices[0], int) else "NAME"
        meaning += f" One of {', '.join(f'`{choice}`' for choice in flag.choices)}."
    if others := flag.variables[1:]:
        meaning += f" Also `{'` and `'.join(others)}`."
    usage = ", ".join(flag.spellings)
    if not flag.is_switch:
        usage += f" {value} ..." if flag.is_list and not flag.repeats else f" {value}"
    default = flag.shown_default and f"`{flag.shown_default}`"
    return f"| `{usage}` | {default} | {meaning} |"


if __name__ == "__main__":
    print(options_page())
