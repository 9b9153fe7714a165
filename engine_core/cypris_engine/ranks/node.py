"""The ranks of one machine: their processes, and the shared-memory queues to and from them."""

import math
import socket
from collections.abc import Container, Iterator
from typing import Protocol

import zmq

from cypris_engine.ranks.vitals import read_vitals
from cypris_proto.launch import NodeLaunch, WorkerLaunch
from cypris_proto.process import Child, stop_children
from cypris_proto.shm_queue import PeerGoneError, QueueReader, QueueWriter
from cypris_proto.worker_messages import Failed, FromWorker, Inspect, Report, ToWorker, most_unanswered

Source = int | zmq.Socket[bytes]

STOP_SECONDS = 3.0  # Less than the core itself is given, so that it is the one to reap them.


class WorkerError(Exception):
    """A rank failed, died or stalled. The message is its own reason, where it gave one."""


class Node(Protocol):
    ranks: range
    name: str | None  # None is this machine.

    def sources(self) -> list[Source]:
        """What to poll. A rank that has failed is no longer among them."""

    def read(self, ready: Container[Source]) -> Iterator[Report]:
        """Never blocks."""

    def send(self, message: ToWorker) -> None:
        """To every rank. Never blocks within `most_unanswered`."""

    def inspect(self, inspection: Inspect) -> list[Report]:
        """What is known at once. The rest comes through `read`."""


def poll(sources: list[Source], seconds: float) -> set[Source]:
    poller = zmq.Poller()
    for source in sources:
        poller.register(source, zmq.POLLIN)
    return {source for source, _ in poller.poll(math.ceil(1000 * seconds))}


class _Worker:
    def __init__(self, launch: NodeLaunch, rank: int, output: int | None) -> None:
        self.rank = rank
        self.orders, their_orders = socket.socketpair()
        self.results, their_results = socket.socketpair()
        with their_orders, their_results:
            fds = their_orders.fileno(), their_results.fileno()
            worker = WorkerLaunch(launch.logging, launch, rank, *fds)
            self.process = Child("worker", "cypris_workers", worker, fds, output)
        self._reader: QueueReader[FromWorker] | None = None

    def read(self) -> FromWorker | None:
        """Once `results` is readable. The first thing to arrive is the queue itself."""
        try:
            if self._reader:
                return self._reader.receive()
            self._reader = QueueReader(self.results, FromWorker)
        except PeerGoneError:
            return Failed(self.process.obituary())
        return None

    def close(self) -> None:
        (self._reader or self.results).close()


class LocalNode:
    """Its workers die with the thread that made it. `output` takes their logs in place of our standard error."""

    name: str | None = None

    def __init__(self, launch: NodeLaunch, output: int | None = None) -> None:
        self.ranks = launch.ranks
        self._workers = [_Worker(launch, rank, output) for rank in self.ranks]
        self._living = {worker.results.fileno(): worker for worker in self._workers}
        readers = [worker.orders for worker in self._workers]
        self._orders: QueueWriter[ToWorker] = QueueWriter(readers, most_unanswered(launch.parallel))
        self._broken = False

    def sources(self) -> list[Source]:
        return list(self._living)

    def read(self, ready: Container[Source]) -> Iterator[Report]:
        for source, worker in list(self._living.items()):
            if source in ready and (message := worker.read()):
                if isinstance(message, Failed):
                    del self._living[source]
                yield Report(worker.rank, message)

    def send(self, message: ToWorker) -> None:
        try:
            if not self._broken:
                self._orders.send(message)
        except PeerGoneError:
            self._broken = True  # `read` is about to find that worker's last words, or its death.

    def inspect(self, inspection: Inspect) -> list[Report]:
        if inspection.ask_workers:
            for worker in self._living.values():
                worker.process.ask()
        return [Report(worker.rank, read_vitals(worker.process.pid)) for worker in self._living.values()]

    def close(self) -> None:
        stop_children([worker.process for worker in self._workers], STOP_SECONDS)
        self._orders.close()
        for worker in self._workers:
            worker.close()
