"""The images that one frontend's generations use, for one model."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable

from cypris.errors import EngineDownError
from cypris_proto.images import Image

MOST_HELD_BYTES = 2 * 2**30


def message_of(image: Image) -> bytes:
    """Its `HoldImage`, as its process encoded it. The arrays are views of that, so it is never copied here."""
    message = next(iter(image.arrays.values())).data.obj
    assert isinstance(message, bytes)
    return message


class Holds:
    """An engine gets each with its first request that needs it, and releases it after the last generation here.

    Only for the event loop.
    """

    def __init__(self, release: Callable[[bytes], None]) -> None:
        self.messages: dict[bytes, bytes] = {}  # By digest.
        self._release, self._users, self._bytes = release, Counter[bytes](), 0
        self._freed, self._outage = asyncio.Event(), ""

    def take(self, images: Iterable[Image]) -> None:
        for image in images:
            self._users[image.digest] += 1
            if self._users[image.digest] == 1:
                self.messages[image.digest] = message = message_of(image)
                self._bytes += len(message)

    def give_back(self, images: Iterable[Image]) -> None:
        for image in images:
            self._users[image.digest] -= 1
            if not self._users[image.digest] and not self._outage:
                del self._users[image.digest]
                self._bytes -= len(self.messages.pop(image.digest))
                self._release(image.digest)
                self._freed.set()

    async def wait_for_room(self) -> None:
        while self._bytes >= MOST_HELD_BYTES and not self._outage:
            self._freed.clear()
            await self._freed.wait()
        if self._outage:
            raise EngineDownError(self._outage)

    def close(self, reason: str) -> None:
        """They went with the model. A late release must not reach the next one, which may have the same digest."""
        self._outage = reason
        self._freed.set()
