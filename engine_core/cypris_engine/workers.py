"""Starts the worker processes and talks to them over the shared-memory queues."""

import socket
from typing import TypeVar

from cypris_proto.launch import EngineLaunch, WorkerLaunch
from cypris_proto.process import Child, stop_children
from cypris_proto.shm_queue import PeerGoneError, QueueReader, QueueWriter
from cypris_proto.worker_messages import Failed, FromWorker, ToWorker

Reply = TypeVar("Reply", bound=FromWorker)

STOP_SECONDS = 3.0  # Less than the core itself is given, so that it is the one to reap them.


class WorkerError(Exception):
    """A worker failed or died. The message is its own reason, where it gave one."""


class Workers:
    """All ranks get every message; each answers on a queue of its own."""

    def __init__(self, launch: EngineLaunch, ranks: int = 1) -> None:
        self._children: list[Child] = []
        steps, self._result_sockets = [], []
        for rank in range(ranks):
            (our_steps, their_steps), (our_results, their_results) = socket.socketpair(), socket.socketpair()
            with their_steps, their_results:
                fds = their_steps.fileno(), their_results.fileno()
                worker = WorkerLaunch(launch.logging_level, launch.model, launch.engine, *fds)
                self._children.append(Child(f"worker of rank {rank}", "cypris_workers", worker, fds))
            steps.append(our_steps)
            self._result_sockets.append(our_results)
        self._steps: QueueWriter[ToWorker] = QueueWriter(steps)
        self._results: dict[int, QueueReader[FromWorker]] = {}

    def fileno(self) -> int:
        """Readable when the first rank has answered or died."""
        return self._result_sockets[0].fileno()

    def send(self, message: ToWorker) -> None:
        try:
            self._steps.send(message)
        except PeerGoneError as gone:
            while True:  # Read up to its last words, or the end of its queue: either raises.
                self._receive_from(gone.peer)

    def receive(self, kind: type[Reply]) -> Reply:
        """Wait for every rank's answer, and return the first rank's."""
        reply, *_ = [self._receive_from(rank) for rank in range(len(self._children))]
        if not isinstance(reply, kind):
            raise WorkerError(f"a worker sent {type(reply).__name__} in place of {kind.__name__}")
        return reply

    def close(self) -> None:
        stop_children(self._children, STOP_SECONDS)

    def _receive_from(self, rank: int) -> FromWorker:
        try:
            if rank not in self._results:
                self._results[rank] = QueueReader(self._result_sockets[rank], FromWorker)
            reply = self._results[rank].receive()
        except PeerGoneError:
            raise WorkerError(self._children[rank].obituary()) from None
        if isinstance(reply, Failed):
            raise WorkerError(reply.reason)
        return reply
