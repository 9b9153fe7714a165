"""The process that runs a chat template. Only a process can be stopped in the midst of `9 ** 9 ** 9`.

Its setup is the template, and it answers each job with [text, fault].
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from cypris.sandbox import MOST_MEMORY, answer_jobs
from cypris.text.jinja_dialect import SANDBOX

MOST_CHARACTERS = 2**22
LEAST_SECONDS = 2  # Of processor time, and as many again for each MiB of a job.
LONGEST_FAULT = 1000


def _join(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MOST_CHARACTERS:
            raise ValueError(f"its characters are more than the limit of {MOST_CHARACTERS}")
    return "".join(kept).encode().decode()  # A lone surrogate fails here, and not in the tokenizer.


def _renderer(source: str) -> Callable[[dict[str, Any]], object]:
    compiled = functools.cache(lambda: SANDBOX.from_string(source))  # Compiling works out constants, so it is timed.

    def render(variables: dict[str, Any]) -> object:
        try:
            return [_join(compiled().generate(variables)), None]
        except MemoryError:
            return [None, f"it needs more than the limit of {MOST_MEMORY // 2**20} MiB of memory"]
        except Exception as error:  # A template is a program, and can fail in any way on what it is given.
            return [None, str(error)[:LONGEST_FAULT].encode(errors="replace").decode()]

    return render


if __name__ == "__main__":
    answer_jobs(_renderer, lambda size: LEAST_SECONDS * (1 + size / 2**20))
