import os
import random
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cypris_proto.shm_queue import PeerGoneError, QueueReader, QueueWriter


def queue(readers=1, **ring):
    ours, theirs = zip(*(socket.socketpair() for _ in range(readers)), strict=True)
    return QueueWriter(list(ours), **ring), [QueueReader(end, bytes) for end in theirs]


@pytest.mark.parametrize("seed", range(12))
def test_every_reader_gets_every_message_in_order_whatever_its_size_and_their_pace(seed):
    rng = random.Random(seed)
    messages = [rng.randbytes(rng.choice([0, 1, rng.randint(58, 66), 5000])) for _ in range(300)]
    descriptors = len(os.listdir("/proc/self/fd"))
    writer, readers = queue(rng.randint(1, 3), slots=rng.choice([1, 2, 8]), slot_bytes=64)

    def read(reader, pace):
        received = []
        for _ in messages:
            time.sleep(pace.choice([0] * 20 + [0.001]))
            received.append(reader.receive())
        return received

    with ThreadPoolExecutor(len(readers)) as pool:
        results = pool.map(read, readers, map(random.Random, range(len(readers))))
        for message in messages:
            writer.send(message)
        assert list(results) == [messages] * len(readers)
    for end in (writer, *readers):
        end.close()
    del writer, readers, end
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("size", [40, 5000])
def test_a_raw_buffer_outlives_its_slot(size):
    ours, theirs = socket.socketpair()
    writer, reader, views = QueueWriter([ours], slots=1, slot_bytes=64), QueueReader(theirs, memoryview), []
    for byte in range(3):
        writer.send(memoryview(bytes([byte]) * size))
        views.append(reader.receive())
    assert views == [bytes([byte]) * size for byte in range(3)]


def test_a_reader_is_readable_exactly_while_a_message_waits():
    writer, (reader,) = queue()
    for message in (b"a", b"b"):
        writer.send(message)
    for _ in range(2):
        assert select.select([reader], [], [], 0)[0]
        reader.receive()
    assert not select.select([reader], [], [], 0)[0]


def test_a_writers_last_messages_outlive_it():
    writer, (reader,) = queue(slot_bytes=64)
    writer.send(b"read")
    reader.receive()  # Its acknowledgement is still unread when the writer goes.
    writer.send(b"small")
    writer.send(b"large" * 100)
    writer.close()
    assert [reader.receive(), reader.receive()] == [b"small", b"large" * 100]
    with pytest.raises(PeerGoneError):
        reader.receive()


def test_a_reader_that_is_gone_from_the_start_is_reported_by_the_first_send():
    ours, theirs = socket.socketpair()
    theirs.close()
    writer = QueueWriter([ours])
    with pytest.raises(PeerGoneError):
        writer.send(b"first")


def test_a_blocked_writer_learns_which_reader_has_gone():
    writer, readers = queue(2, slots=1)
    writer.send(b"first")
    readers[0].receive()
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(writer.send, b"second")
        time.sleep(0.05)
        assert not blocked.done()
        readers[1].close()
        with pytest.raises(PeerGoneError, match="peer 1 "):
            blocked.result(5)
