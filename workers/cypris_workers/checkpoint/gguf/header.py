"""Parses the front of a GGUF file: its metadata, and where its tensors lie.

The gguf library's reader takes ten seconds over a large vocabulary, and trusts every count that it meets.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Size

MAGIC = b"GGUF"
VERSIONS = (2, 3)
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # struct's letter for each type.
STRING, ARRAY = 8, 9
MOST_ITEMS = 2**22
LONGEST_STRING = 2**27  # A whole tokenizer.json may be one.
MOST_DIMENSIONS = 4


_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Metadata:
    path: Path
    values: dict[str, object]

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """The value, which must be of the type `kind`. Without a default it must be present."""
        if key not in self.values:
            if default is ...:
                raise StartupError(f"{self.path} lacks {key} in its metadata")
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"{key} in {self.path} is not valid: {error}") from None


@dataclass(frozen=True)
class Entry:
    path: Path
    key: str
    shape: tuple[int, ...]  # In torch's order, the reverse of the file's.
    type: int
    start: int  # From the beginning of the file.

    def __str__(self) -> str:
        return f"{self.key} in {self.path.name}"


Header = tuple[Metadata, list[Entry]]


class CutShortError(StartupError):
    """The bytes end before the header does."""


def has_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_header(path: Path) -> Header:
    try:
        if not path.stat().st_size:
            return parse_header(path, b"")  # An empty file cannot be mapped.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse_header(path, data)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def parse_header(path: Path, data: bytes | mmap.mmap) -> Header:
    """`data` is the file, or its front."""
    if not (front := data[:64]).startswith(MAGIC):
        what = "a Git LFS pointer: run git lfs pull" if b"git-lfs" in front else "not a GGUF file"
        raise StartupError(f"{path} is {what}")
    return _Parser(path, data).parse()


class _Parser:
    def __init__(self, path: Path, data: bytes | mmap.mmap) -> None:
        self._path, self._data = path, data
        self._at = len(MAGIC)
        self._subject = "its header"  # What is being read, for errors.

    def parse(self) -> Header:
        if (version := self._number("I")) not in VERSIONS:
            what = "big-endian GGUF" if version / 2**24 in VERSIONS else f"GGUF version {version}"
            raise StartupError(f"{self._path} is {what}; versions 2 and 3, little-endian, are supported")
        tensor_count, value_count = self._count("Q", MOST_ITEMS), self._count("Q", MOST_ITEMS)
        values: dict[str, object] = {}
        for _ in range(value_count):
            key = self._key(values)
            values[key] = self._value()
        places: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(tensor_count):
            key = self._key(places)
            shape = self._numbers("Q", self._count("I", MOST_DIMENSIONS))[::-1]
            places[key] = shape, self._number("I"), self._number("Q")

        metadata = Metadata(self._path, values)
        alignment = metadata.get("general.alignment", Size, 32)
        origin = self._at + -self._at % alignment
        for key, (shape, _, offset) in places.items():
            if offset % alignment or not shape or 0 in shape:
                raise StartupError(f"{self._path} is damaged: {key} has shape {list(shape)} and offset {offset}")
        return metadata, [Entry(self._path, key, shape, kind, origin + at) for key, (shape, kind, at) in places.items()]

    def _key(self, known: dict[str, Any]) -> str:
        (key,) = self._strings(1)
        if key in known or not key.isprintable() or not 0 < len(key) < 2**10:
            raise self._fault("the next name is repeated or unreadable")
        self._subject = key
        return key

    def _value(self) -> object:
        if (kind := self._number("I")) == ARRAY:
            return self._items(self._number("I"), self._count("Q", MOST_ITEMS))
        return self._items(kind, 1)[0]

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return self._strings(count)
        if kind not in SCALARS:
            raise self._fault(f"there is no type of value {kind}")
        return list(self._numbers(SCALARS[kind], count))

    def _strings(self, count: int) -> list[str]:
        """This loop is most of the time that opening a file takes."""
        data, end, size, strings = self._data, self._at, len(self._data), []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + (_LENGTH.unpack_from(data, end)[0] if start <= size else 0)
            if end > size or end - start > LONGEST_STRING:
                raise self._fault("a string runs past its end", CutShortError)
            strings.append(data[start:end].decode("utf-8", "backslashreplace"))
        self._at = end
        return strings

    def _count(self, letter: str, most: int) -> int:
        if (count := self._number(letter)) > most:
            raise self._fault(f"it claims a count of {count}")
        return count

    def _number(self, letter: str) -> int:
        return int(self._numbers(letter, 1)[0])

    def _numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        numbers = struct.Struct(f"<{count}{letter}")
        start, self._at = self._at, self._at + numbers.size
        if self._at > len(self._data):
            raise self._fault("it ends there", CutShortError)
        return numbers.unpack_from(self._data, start)

    def _fault(self, cause: str, kind: type[StartupError] = StartupError) -> StartupError:
        return kind(f"{self._path} is cut short or damaged at {self._subject}: {cause}")
