"""Bounds the requests that a frontend is still reading, tokenizing or fetching images for."""

from starlette.types import Scope

from cypris.errors import OverloadedError

SHARE = "cypris.share"

ROOM_BYTES = 2**29
LEAST_SHARE = 2**16  # What a request counts for, however small its body.
SMALL_REQUESTS_PART = 1 / 4  # Of the room. Uploads cannot fill it, and so keep chats out.


class Room:
    def __init__(self) -> None:
        self.taken = 0

    def enter(self) -> "Share":
        (share := Share(self)).grow(LEAST_SHARE)
        return share


class Share:
    """It counts the bytes that have come, so a length that is only announced keeps nobody out."""

    def __init__(self, room: Room) -> None:
        self._room, self._size = room, 0

    def grow(self, size: int) -> None:
        if (more := size - self._size) <= 0:
            return
        if self._room.taken + more > ROOM_BYTES * (1 if size <= LEAST_SHARE else 1 - SMALL_REQUESTS_PART):
            raise OverloadedError("the server is overloaded: too many requests are being read; try again", 1)
        self._room.taken += more
        self._size = size

    def leave(self) -> None:
        self._room.taken -= self._size
        self._size = 0


def pass_to_engine(scope: Scope) -> None:
    """Just before the work starts, with no `await` between. The engines' queues may have filled since the gate."""
    scope[SHARE].leave()
    scope["app"].state.engine.require_room()
