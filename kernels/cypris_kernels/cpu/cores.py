"""How many threads the kernels get."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """torch's choice, which is OMP_NUM_THREADS or else the physical cores, within this process's limits."""
    return min(torch.get_num_threads(), len(os.sched_getaffinity(0)), *_quotas())


def _quotas() -> Iterator[int]:
    """In cores, of this process's control groups and those above them. A container sees its own as the root."""
    with contextlib.suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in MEMBERSHIPS.read_text().splitlines()):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # Versions 1 and 2.
            for level in (own := Path(group.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # No such limit, or "max".
                    words = " ".join((CGROUPS / controllers / level / name).read_text() for name in files).split()
                    quota, period = map(int, words)
                    if quota > 0:
                        yield math.ceil(quota / period)
