"""The responses that clients have stored, so that any frontend can read or continue one. Their bytes are opaque here.

Each holds only its own turn and points to the turn before, so a conversation takes its size once. A turn lives until
its response and all that continue it are gone.
"""

from collections import OrderedDict

from msgspec import Struct

from cypris_proto.engine_messages import StoredPart, StorePut

MOST_STORED_BYTES = 2**28
OVERHEAD_BYTES = 512  # Python's own, for one turn.


class _Turn(Struct, gc=False):
    earlier: "_Turn | None"
    question: bytes
    answer: bytes
    holders: int = 1

    @property
    def size(self) -> int:
        return len(self.question) + len(self.answer) + OVERHEAD_BYTES


class StoredResponses:
    def __init__(self, most_bytes: int = MOST_STORED_BYTES) -> None:
        self.size, self._most_bytes = 0, most_bytes
        self._labelled: OrderedDict[bytes, tuple[bytes, _Turn]] = OrderedDict()  # The least recently used first.

    def put(self, put: StorePut) -> bool:
        """False if the response that it continues is gone."""
        if put.after and put.after not in self._labelled:
            return False
        turn = _Turn(self._labelled[put.after][1] if put.after else None, put.question, put.answer)
        if turn.earlier:
            turn.earlier.holders += 1
        self.delete(put.key)
        self._labelled[put.key] = put.label, turn
        self.size += len(put.label) + turn.size
        while self.size > self._most_bytes:
            self.delete(next(iter(self._labelled)))
        return True

    def read(self, key: bytes, part: StoredPart) -> bytes:
        """Nothing if it is not there."""
        if key not in self._labelled:
            return b""
        self._labelled.move_to_end(key)
        label, turn = self._labelled[key]
        if part == "history":
            return _history(turn)
        return turn.answer if part == "answer" else label + turn.answer

    def delete(self, key: bytes) -> bool:
        """False if it was not there."""
        if key not in self._labelled:
            return False
        label, turn = self._labelled.pop(key)
        self.size -= len(label)
        self._release(turn)
        return True

    def _release(self, turn: _Turn | None) -> None:
        while turn:
            turn.holders -= 1
            if turn.holders:
                return
            self.size -= turn.size
            turn.earlier, turn = None, turn.earlier  # Unlinked, so that Python frees a long chain without recursing.


def _history(turn: _Turn | None) -> bytes:
    parts: list[bytes] = []
    while turn:
        parts += turn.answer, turn.question
        turn = turn.earlier
    return b"".join(reversed(parts))
