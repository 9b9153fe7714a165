"""Writes docs/options.md from the typed config: `make options-page`."""

from cypris.cli.flags import Flag, flags_of
from cypris.cli.legacy import ABSENT, RETIRED
from cypris.cli.serve import Services

INTRODUCTION = """\
# Options

<!-- Written by `make options-page`. To change it, change proto/cypris_proto/config.py. -->

`cypris run MODEL` takes all of these. `cypris engine MODEL` takes all but HTTP, and `cypris frontend` takes HTTP,
the link and logging.

In a flag, `_` equals `-`. A switch may be followed by `true` or `false`. A list is several words, or one JSON array.
Each option can also be set in the environment, as `CYPRIS_` and its name in capitals: `CYPRIS_MAX_MODEL_LEN=8192`.
A flag beats its variable, except for the API key.
"""


def options_page() -> str:
    lines = [INTRODUCTION]
    for group in Services(engine=True, frontends=True).groups:
        lines += [f"## {group.__doc__}\n", "| Flag | Default | Meaning |\n|---|---|---|"]
        lines += [*map(_row, flags_of(group)), ""]
    lines += ["## Flags of Aphrodite and vLLM\n", "These are accepted, with a log line, and change nothing.\n"]
    lines += [f"- `{flag}`: {reason}." for flag, reason in RETIRED.items()]
    lines += ["\nThese are accepted with the value shown, and refused with any other.\n"]
    lines += [f"- `{', '.join(spellings)} {neutral}`" for spellings, neutral in ABSENT.items()]
    return "\n".join(lines)


def _row(flag: Flag) -> str:
    value = "" if flag.is_switch else f" {flag.placeholder}" + " ..." * flag.is_list
    also = f" Also `{'` and `'.join(flag.variables[1:])}`." if flag.variables[1:] else ""
    default = flag.shown_default and f"`{flag.shown_default}`"
    return f"| `{', '.join(flag.spellings)}{value}` | {default} | {flag.description}{also} |"


if __name__ == "__main__":
    print(options_page())
