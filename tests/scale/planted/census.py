"""Tells whoever connects what this process holds. Allocators' counts show a leak that resident memory hides."""

import ctypes
import gc
import json
import os
import socket
import sys
import threading
from collections import Counter


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def malloced_bytes():
    """What native libraries hold, and Python's larger objects. Only glibc tells, since 2.33."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    mallinfo.restype = _Mallinfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo().counts
    return mapped + in_arenas


def take():
    gc.collect()
    blocks, malloced = sys.getallocatedblocks(), malloced_bytes()
    kinds = Counter(type(each).__qualname__ for each in gc.get_objects())  # For naming what has leaked.
    return {"pid": os.getpid(), "blocks": blocks, "malloced": malloced, "kinds": kinds}


def answer_at(path):
    listener = socket.create_server(path, family=socket.AF_UNIX)

    def answer():
        while True:
            with listener.accept()[0] as asker:
                asker.sendall(json.dumps(take()).encode())

    threading.Thread(target=answer, daemon=True).start()
