"""The notes of this frontend's named generations. Every replica gets them, so they stay when a request moves."""

from collections.abc import Callable

from cypris.replicas.fleet import Fleet
from cypris.replicas.replica import Replica
from cypris_proto.engine_messages import KeyNote


class Notes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.open: dict[int, tuple[KeyNote, Callable[[], None]]] = {}

    def post(self, note: KeyNote, interrupt: Callable[[], None]) -> None:
        self.open[note.id] = note, interrupt
        if note.finished:
            del self.open[note.id]
        for replica in self._fleet.connected:
            if not replica.is_silent:  # They would pile up.
                replica.link.send(note)

    def tell(self, newcomer: Replica) -> None:
        for note, _ in self.open.values():
            newcomer.link.send(note)

    def interrupt(self, note_id: int) -> None:
        if note_id in self.open:
            self.open[note_id][1]()
