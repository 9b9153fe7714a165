import msgspec
import pytest

from cypris_engine.frontends.keyed import KEPT_SECONDS, MOST_NOTES, KeyedGenerations
from cypris_proto.engine_messages import MOST_NOTE_BYTES, KeyNote, ToEngine


def test_a_key_finds_the_one_that_runs_or_the_last_that_did_and_never_one_of_two():
    keyed = KeyedGenerations()
    keyed.post(b"one", KeyNote(b"key", 0, b"first", finished=True), 0)
    keyed.post(b"two", KeyNote(b"key", 0, b"second", finished=False), 1)
    assert (keyed.find(b"key", 1).frontend, keyed.find(b"other", 1)) == (b"two", None)
    keyed.post(b"one", KeyNote(b"key", 1, b"third", finished=False), 2)
    assert keyed.find(b"key", 2) is None
    keyed.post(b"one", KeyNote(b"key", 1, b"third, whole", finished=True), 3)
    assert keyed.find(b"key", 3).note.text == b"second"
    keyed.post(b"two", KeyNote(b"key", 0, b"second, whole", finished=True), 4)
    assert keyed.find(b"key", 4).note.text == b"second, whole"


def test_a_note_lapses_unless_it_is_repeated():
    keyed = KeyedGenerations()
    for key, number, now in [(b"alive", 0, 0), (b"dead", 1, 0), (b"alive", 0, KEPT_SECONDS)]:
        keyed.post(b"", KeyNote(key, number, b"", finished=False), now)
    assert [bool(keyed.find(key, KEPT_SECONDS + 1)) for key in (b"alive", b"dead")] == [True, False]


def test_notes_are_bounded_in_number_and_size():
    keyed = KeyedGenerations()
    for number in range(MOST_NOTES + 1):
        keyed.post(b"", KeyNote(b"%d" % number, number, b"", finished=True), 0)
    assert [bool(keyed.find(key, 0)) for key in (b"0", b"1")] == [False, True]
    for key, text in [(bytes(33), b""), (b"", bytes(MOST_NOTE_BYTES + 1))]:
        with pytest.raises(msgspec.ValidationError, match="length <="):
            msgspec.msgpack.decode(msgspec.msgpack.encode(KeyNote(key, 0, text, finished=False)), type=ToEngine)
