"""Sizes of memory, as an operator writes and reads them."""

import re
from fractions import Fraction

from cypris_proto.errors import StartupError

MIB, GIB = 2**20, 2**30
SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([kmgt])i?)?(b)?\s*", re.IGNORECASE | re.ASCII)
LEAST_BARE_NUMBER = 2**18  # Whoever writes less means GiB or MiB.


def parse_size(text: str, flag: str) -> int:
    """G and GB mean GiB, as they do on a card's box."""
    if not (match := SIZE.fullmatch(text)):
        raise StartupError(f"{flag}: {text!r} is not a size such as 8GiB or 512MiB")
    number, prefix, byte = match.groups("")
    size = int(Fraction(number) * 1024 ** ("", "k", "m", "g", "t").index(prefix.lower()))
    if size == 0:
        raise StartupError(f"{flag}: {text!r} is no memory at all")
    if not prefix and not byte and size < LEAST_BARE_NUMBER:
        meant = "GiB" if size < 1024 else "MiB"
        raise StartupError(f"{flag}: {number} alone would be bytes. Give a unit, such as {number}{meant}")
    return size


def show_size(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB // 10 else f"{size / MIB:.1f} MiB"
