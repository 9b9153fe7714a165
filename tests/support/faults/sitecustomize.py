"""With this folder on PYTHONPATH, the environment makes a worker or the core misbehave.

FAULT="RANK FUNCTION ACTION"  That worker does so on entering a function.
POISON="WHO TOKEN ACTION"     A "worker" or the "core" does so in each step for a request whose prompt has the token.
FAULT_AFTER=FILE              Either only once the file exists.
FAULT_ONCE=FILE               Either only if the file does not exist, which it then makes. That outlasts restarts.
"""

import ctypes
import mmap
import os
import signal
import sys
import time
from array import array
from pathlib import Path


def fail():
    raise OSError("the disk is on fire")


def sleep():
    time.sleep(3600)


def spin():
    while True:
        pass


def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def toil():
    """A slow load: memory fills up, a little at a time."""
    for _ in range(10 * int(os.environ["TOIL_SECONDS"])):
        mmap.mmap(-1, 4096).write(b"weights")
        time.sleep(0.1)


def misbehave(action):
    if not os.path.exists(os.environ.get("FAULT_AFTER", "/")):
        return
    if once := os.environ.get("FAULT_ONCE"):
        try:
            Path(once).touch(exist_ok=False)
        except FileExistsError:
            return
    globals()[action]()


def plant(rank, function, action):
    from cypris_workers import worker

    owner = worker if hasattr(worker, function) else worker.Runner
    serve, sound = worker.serve, getattr(owner, function)

    def faulty(*arguments):
        misbehave(action)
        return sound(*arguments)

    def serve_with_fault(launch, parent):
        if launch.rank == int(rank):
            setattr(owner, function, faulty)
        serve(launch, parent)

    worker.serve = serve_with_fault


def poison(owner, function, token, action):
    """The function's last argument is an order to the workers."""
    from cypris_proto.worker_messages import Step

    sound, is_poisoned = getattr(owner, function), {}

    def faulty(self, order):
        if isinstance(order, Step):
            is_poisoned.update({new.row: token in array("i", new.tokens)[: new.prompt_len] for new in order.new_rows})
            if any(map(is_poisoned.get, order.rows)):
                misbehave(action)
        return sound(self, order)

    setattr(owner, function, faulty)


def poison_if_named(module, who, token, action):
    if (module, who) == ("cypris_workers", "worker"):
        from cypris_workers.runner.runner import Runner

        poison(Runner, "run", int(token), action)
    elif (module, who) == ("cypris_engine", "core"):
        from cypris_engine.ranks.workers import Workers

        poison(Workers, "send", int(token), action)


if "FAULT" in os.environ and sys.orig_argv[-1] == "cypris_workers":
    plant(*os.environ["FAULT"].split())
if "POISON" in os.environ:
    poison_if_named(sys.orig_argv[-1], *os.environ["POISON"].split())
