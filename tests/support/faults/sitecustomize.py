"""With this folder on PYTHONPATH, FAULT="RANK FUNCTION ACTION" makes one worker misbehave on entering a function.

If FAULT_AFTER names a file, it does so only once that exists.
"""

import ctypes
import mmap
import os
import signal
import sys
import time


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


def plant(rank, function, action):
    from cypris_workers import worker

    owner = worker if hasattr(worker, function) else worker.Runner
    serve, sound = worker.serve, getattr(owner, function)

    def faulty(*arguments):
        if os.path.exists(os.environ.get("FAULT_AFTER", "/")):
            globals()[action]()
        return sound(*arguments)

    def serve_with_fault(launch, parent):
        if launch.rank == int(rank):
            setattr(owner, function, faulty)
        serve(launch, parent)

    worker.serve = serve_with_fault


if sys.orig_argv[-1] == "cypris_workers":
    plant(*os.environ["FAULT"].split())
