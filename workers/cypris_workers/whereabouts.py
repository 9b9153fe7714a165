"""Where a worker is, for a core that looks for the cause of a stall."""

import sys
import sysconfig
import threading
import traceback
from pathlib import Path

from cypris_proto.worker_messages import Whereabouts

WAITING_ROOMS = ("/torch/distributed/", "/torch/cuda/", "/parallel/peers.py", "/parallel/connect.py", "/shm_queue.py")
WAITING_CALLS = ("await_feeding",)  # In files that also compute.
CALLS_SHOWN = 3


def find_main_thread() -> Whereabouts:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    calls = [call for call in reversed(traceback.extract_stack(frame)) if not _is_standard(call.filename)]
    place = ", called from ".join(f"{c.name} ({Path(c.filename).name}:{c.lineno})" for c in calls[:CALLS_SHOWN])
    waiting = calls[0].name in WAITING_CALLS or any(room in calls[0].filename for room in WAITING_ROOMS)
    return Whereabouts(place, waiting)


def _is_standard(file: str) -> bool:
    return file.startswith(("<frozen ", sysconfig.get_path("stdlib"))) and "-packages/" not in file
