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


def control_groups() -> Iterator[tuple[Path, bool]]:
    """This process's and those above them, each with whether it is of version 2. A container's own is the root."""
    with contextlib.suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in MEMBERSHIPS.read_text().splitlines()):
            for level in (own := Path(group.lstrip("/")), *own.parents):
                yield CGROUPS / controllers / level, not controllers


def _quotas() -> Iterator[int]:
    """In cores."""
    for folder, is_new in control_groups():
        with contextlib.suppress(OSError, ValueError):  # No such limit, or "max".
            files = ["cpu.max"] if is_new else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if quota > 0:
                yield math.ceil(quota / period)
