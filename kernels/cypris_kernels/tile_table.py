"""The shipped table of measured tiles, by architecture. `make tiles` measures it again on the card at hand.

A kernel whose shape or card is not in the table chooses a tile by rule.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

from cypris_kernels import card

PATH = Path(__file__).with_name("tiles.json")

Entries = dict[str, list[int]]


@functools.cache
def read() -> dict[str, Entries]:
    table: dict[str, Entries] = json.loads(PATH.read_text())
    return table


def measured(key: str) -> list[int] | None:
    return read().get(card.current().architecture, {}).get(key)


@contextlib.contextmanager
def trying(entries: Entries) -> Iterator[None]:
    """Act as if the table had these entries."""
    read().setdefault(card.current().architecture, {}).update(entries)
    try:
        yield
    finally:
        read.cache_clear()


def write(entries: Entries) -> None:
    """Replace this card's part of the table."""
    table = read() | {card.current().architecture: entries}
    parts = [
        f'  "{architecture}": {{\n' + ",\n".join(f'    "{key}": {tile}' for key, tile in tiles.items()) + "\n  }"
        for architecture, tiles in sorted(table.items())
    ]
    PATH.write_text("{\n" + ",\n".join(parts) + "\n}\n")
    read.cache_clear()
