import random

from cypris_engine.frontends.stored import OVERHEAD_BYTES, StoredResponses
from cypris_proto.engine_messages import StorePut


def turn(key, after=b"", padding=0):
    return StorePut(key, after, b"L" + key + b" " * padding, b"Q" + key, b"A" + key)


def test_a_history_outlives_the_responses_in_it():
    store = StoredResponses()
    assert all(map(store.put, [turn(b"1"), turn(b"2", b"1"), turn(b"3", b"2"), turn(b"4", b"1")]))
    assert store.delete(b"1") and store.delete(b"2") and not store.delete(b"2")
    assert not store.put(turn(b"5", b"2"))
    assert [store.read(b"%d" % key, "history") for key in range(2, 6)] == [b"", b"Q1A1Q2A2Q3A3", b"Q1A1Q4A4", b""]
    assert (store.read(b"3", "answer"), store.read(b"3", "labelled answer")) == (b"A3", b"L3A3")


def test_the_least_recently_used_goes_first():
    store = StoredResponses(3 * (OVERHEAD_BYTES + 6))
    for key in (b"1", b"2", b"3"):
        store.put(turn(key))
    store.read(b"1", "answer")
    store.put(turn(b"4"))
    assert [store.read(b"%d" % key, "answer") for key in range(1, 5)] == [b"A1", b"", b"A3", b"A4"]


def test_a_long_chain_takes_its_size_once_and_is_freed():
    store, keys = StoredResponses(), [b"%05d" % number for number in range(50_000)]
    for after, key in zip([b"", *keys], keys, strict=False):
        store.put(turn(key, after))
    assert store.size == len(keys) * (OVERHEAD_BYTES + 18)
    assert len(store.read(keys[-1], "history")) == len(keys) * 12
    assert all(map(store.delete, keys)) and store.size == 0


def test_any_use_stays_within_the_bound_and_keeps_histories_whole():
    rng, store, histories = random.Random(0), StoredResponses(20_000), {b"": b""}
    for number in range(3000):
        key, other = b"%d" % number, rng.choice([b"", *list(histories)[-12:]])
        if rng.random() < 0.2:
            store.delete(other)
        elif store.put(turn(key, other, rng.randrange(2000))):
            histories[key] = histories[other] + b"Q%bA%b" % (key, key)
            assert store.read(key, "history") == histories[key]
        assert store.size <= 20_000
    for key in histories:
        store.delete(key)
    assert store.size == 0
