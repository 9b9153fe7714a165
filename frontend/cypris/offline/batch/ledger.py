"""The input's lines, and where each one's result lies. It is a temporary database, so memory does not grow with it."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id TEXT UNIQUE, refused, content);
    CREATE TABLE results (number INTEGER PRIMARY KEY, start, size, failed);
"""
UNANSWERED = "FROM lines WHERE refused = ? AND number NOT IN (SELECT number FROM results)"


class Line(NamedTuple):
    number: int
    id: str  # Of its result.
    custom_id: str | None


class Ledger:
    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # Threads take turns.
        self._database.executescript(SCHEMA)
        self.total = 0

    def close(self) -> None:
        self._database.close()

    def add(self, line: Line, content: bytes, *, refused: bool) -> None:
        """`content` is the line's text, or its result if it was refused."""
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", (*line, refused, content))
        self.total += 1

    def number_of_id(self, result_id: str) -> int | None:
        return self._number("SELECT number FROM lines WHERE id = ?", result_id)

    def number_of_custom_id(self, custom_id: str | None) -> int | None:
        return self._number("SELECT number FROM lines WHERE custom_id = ?", custom_id)

    def unanswered(self, *, refused: bool) -> Iterator[tuple[Line, bytes]]:
        for *line, content in self._database.execute(f"SELECT number, id, custom_id, content {UNANSWERED}", [refused]):
            yield Line(*line), content

    def count_to_run(self) -> int:
        return self._number(f"SELECT count(*) {UNANSWERED}", False) or 0

    def record(self, number: int, start: int, size: int, *, failed: bool) -> None:
        self._database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", (number, start, size, failed))

    def move(self, number: int, start: int) -> None:
        self._database.execute("UPDATE results SET start = ? WHERE number = ?", (start, number))

    def results(self) -> Iterator[tuple[int, int, int]]:
        """Each line's number, and its result's start and size, in the input's order."""
        return self._database.execute("SELECT number, start, size FROM results ORDER BY number")

    def count_results(self, *, failed: bool) -> int:
        return self._number("SELECT count(*) FROM results WHERE failed = ?", failed) or 0

    def _number(self, query: str, value: object) -> int | None:
        number: int | None = (self._database.execute(query, [value]).fetchone() or [None])[0]
        return number
