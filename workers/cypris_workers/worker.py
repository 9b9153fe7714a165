"""A worker's life: describe the model, load it, and run steps until the core goes away."""

import contextlib
import gc
import logging
import os
import socket
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn, TypeVar

import torch

from cypris_kernels import cpu
from cypris_proto.errors import StartupError
from cypris_proto.launch import WorkerLaunch
from cypris_proto.process import Parent
from cypris_proto.shm_queue import PeerGoneError, QueueReader, QueueWriter
from cypris_proto.worker_messages import (
    Allocate,
    Connect,
    Described,
    DropAdapter,
    Failed,
    FromWorker,
    Loaded,
    Noted,
    Opened,
    Prepare,
    ReadAdapter,
    Ready,
    Step,
    ToWorker,
    WarmUp,
)
from cypris_workers.device import choose_device, describe_device, describe_host, divide_cores
from cypris_workers.loading.rank import RankLoader, open_rank
from cypris_workers.parallel.connect import Rendezvous, connect
from cypris_workers.parallel.peers import PeerError, Peers
from cypris_workers.progress import hide_bars
from cypris_workers.runner.runner import Runner
from cypris_workers.runner.start import load_runner, warm_up
from cypris_workers.whereabouts import find_main_thread

Order = TypeVar("Order", bound=ToWorker)

log = logging.getLogger(__name__)


class Replies:
    """Waits for results on a thread of its own, so that the next step is queued while the last one runs."""

    def __init__(self, core: socket.socket) -> None:
        self._writer: QueueWriter[FromWorker] = QueueWriter([core])
        self._lock = threading.Lock()
        self._pending: SimpleQueue[Callable[[], FromWorker]] = SimpleQueue()

    def start(self) -> None:
        """Once the card is chosen, so that the thread uses it too."""
        threading.Thread(target=self._send_in_order, daemon=True).start()

    def send(self, reply: FromWorker) -> None:
        with self._lock:
            self._writer.send(reply)

    def send_when_done(self, wait: Callable[[], FromWorker]) -> None:
        self._pending.put(wait)

    def fail(self, error: Exception) -> NoReturn:
        """End the process at once: after a device error, an orderly exit may never finish."""
        with contextlib.suppress(PeerGoneError):
            if not isinstance(error, PeerGoneError):
                self.send(Failed(_explain(error), bystander=isinstance(error, PeerError)))
        os._exit(1)

    def _send_in_order(self) -> None:
        try:
            while True:
                self.send(self._pending.get()())
        except Exception as error:
            self.fail(error)


def serve(launch: WorkerLaunch, parent: Parent) -> None:
    replies = Replies(socket.socket(fileno=launch.results_fd))
    parent.on_question = lambda: replies.send(find_main_thread())
    try:
        orders: QueueReader[ToWorker] = QueueReader(socket.socket(fileno=launch.steps_fd), ToWorker)
        loader = _open(launch, orders, replies)
        runner, library = _load(loader, orders, replies), loader.open_library()
        del loader
        while True:
            if isinstance(order := orders.receive(), Step):
                replies.send_when_done(runner.run(order).wait)
                continue
            replies.send(Noted())
            if isinstance(order, Prepare):
                runner.prepare(order, replies.send)
            elif isinstance(order, ReadAdapter) and library:
                library.read(order, replies.send)
            else:
                assert isinstance(order, DropAdapter) and library
                library.drop(order.id)
    except Exception as error:
        replies.fail(error)


def _open(launch: WorkerLaunch, orders: QueueReader[ToWorker], replies: Replies) -> RankLoader:
    node, rank = launch.node, launch.rank
    if rank or launch.logging.log_format == "json":
        hide_bars()
    divide_cores(rank - node.first_rank, node.rank_count)
    peers, device = Peers(node.parallel, rank), choose_device(node.model, rank - node.first_rank)
    loader = open_rank(node.model, node.engine, peers, device)
    text = None if rank else loader.text()
    rendezvous = Rendezvous(node.host) if rank == 0 and node.parallel.ranks > 1 else None
    card = describe_device(device).identity if device.type == "cuda" else None
    replies.send(Opened(card, rendezvous.address if rendezvous else None))
    order = _expect(Connect, orders)
    if order.rendezvous:
        connect(peers, device, rendezvous or order.rendezvous, order.nccl, node.interface)
    description = loader.describe(describe_device(device), describe_host())
    replies.send(Described(description, text, loader.adapter_options if loader.bank else None))
    return loader


def _load(loader: RankLoader, orders: QueueReader[ToWorker], replies: Replies) -> Runner:
    sizes = _expect(Allocate, orders).sizes
    gc.freeze()  # A collection that walks all of torch would hold up a step for tens of milliseconds.
    runner = load_runner(loader, sizes)
    replies.send(Loaded())
    _expect(WarmUp, orders)
    warm_up(runner, loader.tower)
    if loader.device.type == "cuda" or cpu.library():
        torch.set_num_threads(1)  # What is left to torch on the host is small, and its pool would spin after each.
    gc.freeze()
    replies.start()
    replies.send(Ready())
    return runner


def _expect(kind: type[Order], orders: QueueReader[ToWorker]) -> Order:
    order = orders.receive()
    assert isinstance(order, kind)
    return order


def _explain(error: Exception) -> str:
    if isinstance(error, StartupError | PeerError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU ran out of memory; another program may have taken some. Lower --gpu-memory-utilization"
    log.error("The worker failed.", exc_info=error)
    return f"the worker failed: {type(error).__name__}: {error}"
