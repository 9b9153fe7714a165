"""The generations that clients have named with a key, so that any frontend can read or interrupt one.

A frontend repeats its whole note while the generation runs. So any note may be forgotten, and those of a
frontend that has died lapse by themselves.
"""

from collections import OrderedDict
from dataclasses import dataclass

from cypris_proto.engine_messages import KeyNote

MOST_NOTES = 1024
KEPT_SECONDS = 60.0


@dataclass(frozen=True)
class Posted:
    frontend: bytes
    note: KeyNote
    at: float


class KeyedGenerations:
    def __init__(self) -> None:
        self._posted: OrderedDict[tuple[bytes, int], Posted] = OrderedDict()  # The oldest first.

    def post(self, frontend: bytes, note: KeyNote, now: float) -> None:
        self._posted[frontend, note.id] = Posted(frontend, note, now)
        self._posted.move_to_end((frontend, note.id))
        self._forget(now)

    def find(self, key: bytes, now: float) -> Posted | None:
        """The generation that runs under the key, or else the last that did.

        Kobold Lite draws its keys from only 9,000. A key that two are running under finds neither.
        """
        self._forget(now)
        matches = [posted for posted in self._posted.values() if posted.note.key == key]
        candidates = [posted for posted in matches if not posted.note.finished] or matches[-1:]
        return candidates[0] if len(candidates) == 1 else None

    def _forget(self, now: float) -> None:
        posted = self._posted
        while len(posted) > MOST_NOTES or (posted and now - next(iter(posted.values())).at > KEPT_SECONDS):
            posted.popitem(last=False)
