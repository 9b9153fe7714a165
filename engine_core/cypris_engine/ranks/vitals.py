"""What the kernel shows of a worker, which needs no help from the worker."""

import contextlib
from pathlib import Path

from cypris_proto.worker_messages import Vitals

STATE, SESSION, FAULTS, TICKS = 0, 3, slice(7, 11), slice(11, 15)  # In /proc/PID/stat, after the name.
TRAFFIC = ("rchar:", "read_bytes:", "write_bytes:")  # Not wchar, which a progress bar raises while it stands still.


def read_vitals(leader: int) -> Vitals:
    """Of a session's leader. Its work includes that of the programs it runs, such as compilers."""
    work, ticks, stopped = 0, 0, False
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # It has ended meanwhile.
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[SESSION]) != leader:
                continue
            stopped |= folder.name == str(leader) and fields[STATE] in b"Tt"
            ticks += sum(map(int, fields[TICKS]))
            # CPU time would also count an endless loop, so it serves only where a sandbox hides the page faults.
            work += sum(map(int, fields[FAULTS])) or sum(map(int, fields[TICKS]))
            lines = (folder / "io").read_text().splitlines()
            work += sum(int(line.split()[1]) for line in lines if line.startswith(TRAFFIC))
    return Vitals(work, stopped, ticks)
