"""Measures JSON before it is decoded. The decoder recurses, and holds the GIL until it has built every value."""

from collections.abc import Iterator
from itertools import accumulate

from cypris.errors import BadRequestError

DEEPEST = 128
MOST_CONTAINERS = 2**17
MOST_STRINGS = 2**19  # Keys too.
MOST_VALUES = 2**22

_PIECE_BYTES = 2**17
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes.


def check_shape(raw: bytes) -> None:
    if len(raw) <= _PIECE_BYTES and raw.count(b"[") + raw.count(b"{") <= DEEPEST:
        return
    depth = containers = quotes = commas = 0
    for piece in _without_escapes(raw):
        stretches = piece.translate(None, _NO_STRUCTURE).split(b'"')
        structure = b"".join(stretches[quotes % 2 :: 2])
        steps = structure.translate(_STEPS, b",")
        if max(accumulate(memoryview(steps).cast("b"), initial=depth)) > DEEPEST:
            raise BadRequestError(None, f"the body is nested too deeply: the limit is {DEEPEST} levels")
        opened = steps.count(1)
        depth, containers = depth + 2 * opened - len(steps), containers + opened
        quotes, commas = quotes + len(stretches) - 1, commas + len(structure) - len(steps)
        _check_count(containers, MOST_CONTAINERS, "objects and arrays")
        _check_count(quotes // 2, MOST_STRINGS, "strings and keys")
        _check_count(commas + 1, MOST_VALUES, "values")


def _without_escapes(raw: bytes) -> Iterator[bytes]:
    """In pieces, between which other threads get their turn. The quotes that remain open or close a string."""
    is_escaped = False
    for start in range(0, len(raw), _PIECE_BYTES):
        piece = raw[start + is_escaped : start + _PIECE_BYTES].replace(b"\\\\", b"")
        is_escaped = piece.endswith(b"\\")
        yield piece.replace(b'\\"', b"")


def _check_count(count: int, most: int, things: str) -> None:
    if count > most:
        raise BadRequestError(None, f"the body has more than the limit of {most} {things}")
