"""A worker's life: describe the model, load it, and run steps until the core goes away."""

import contextlib
import gc
import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NoReturn

import torch

from cypris_kernels import cpu
from cypris_proto.description import Sizes
from cypris_proto.errors import StartupError
from cypris_proto.launch import WorkerLaunch
from cypris_proto.shm_queue import PeerGoneError, QueueReader, QueueWriter
from cypris_proto.worker_messages import Allocate, Described, Failed, FromWorker, Ready, Step, ToWorker
from cypris_workers.loader import Loader
from cypris_workers.runner.runner import Runner

log = logging.getLogger(__name__)


class Replies:
    """Waits for results on a thread of its own, so that the next step is queued while the last one runs."""

    def __init__(self, core: socket.socket) -> None:
        self._writer: QueueWriter[FromWorker] = QueueWriter([core])
        self._lock = threading.Lock()
        self._pending: SimpleQueue[Callable[[], FromWorker]] = SimpleQueue()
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
                self.send(Failed(_explain(error)))
        os._exit(1)

    def _send_in_order(self) -> None:
        try:
            while True:
                self.send(self._pending.get()())
        except Exception as error:
            self.fail(error)


def serve(launch: WorkerLaunch) -> None:
    replies = Replies(socket.socket(fileno=launch.results_fd))
    try:
        orders: QueueReader[ToWorker] = QueueReader(socket.socket(fileno=launch.steps_fd), ToWorker)
        runner = _start(launch, orders, replies)
        while True:
            step = orders.receive()
            assert isinstance(step, Step)
            replies.send_when_done(runner.run(step).wait)
    except Exception as error:
        replies.fail(error)


def _start(launch: WorkerLaunch, orders: QueueReader[ToWorker], replies: Replies) -> Runner:
    loader = Loader(launch.model)
    replies.send(Described(loader.describe()))
    order = orders.receive()
    assert isinstance(order, Allocate)
    gc.freeze()  # A collection that walks all of torch would hold up a step for tens of milliseconds.
    runner = start_runner(loader, order.sizes, graphs=not launch.engine.enforce_eager)
    if loader.device.type == "cuda" or cpu.library():
        torch.set_num_threads(1)  # What is left to torch on the host is small, and its pool would spin after each.
    gc.freeze()
    replies.send(Ready())
    return runner


def start_runner(loader: Loader, sizes: Sizes, *, graphs: bool) -> Runner:
    runner = Runner(loader.allocate(), loader.config, sizes, loader.dtype)
    with ThreadPoolExecutor(1) as background:
        filled = background.submit(loader.fill)  # It waits on the disk and the bus, and compiling on one core.
        runner.compile_kernels()
        filled.result()
    runner.warm_up(graphs=graphs)
    return runner


def _explain(error: Exception) -> str:
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU ran out of memory; another program may have taken some. Lower --gpu-memory-utilization"
    log.error("The worker failed.", exc_info=error)
    return f"the worker failed: {type(error).__name__}: {error}"
