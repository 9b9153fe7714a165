"""Divides this machine's cards, or else its cores, among replicas. It asks the drivers, since torch is not ours."""

import contextlib
import ctypes
import itertools
import math
import os
from pathlib import Path
from typing import NamedTuple

from cypris_proto.config import ModelConfig, ParallelConfig
from cypris_proto.errors import StartupError

CARD_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # AMD's runtime reads the first that is set.
CPUS = Path("/sys/devices/system/cpu")
CGROUP = Path("/sys/fs/cgroup")
AMD_NODES, RENDER_NODES = Path("/sys/class/kfd/kfd/topology/nodes"), Path("/dev/dri")


class Share(NamedTuple):
    variables: dict[str, str]
    cores: list[int]  # With none, it may use all.


def divide_machine(replicas: int, model: ModelConfig, parallel: ParallelConfig) -> list[Share]:
    if replicas == 1:
        return [Share({}, [])]
    if parallel.distributed_executor_backend == "ray":
        raise StartupError(
            "--data-parallel-size does not work with --distributed-executor-backend ray: "
            "start a cypris engine for each replica, and give all their addresses to cypris frontend"
        )
    cards = [] if model.device == "cpu" else _visible_cards()
    if cards or model.device == "cuda":
        return _divide_cards(cards, replicas, parallel.ranks)
    return _divide_cores(replicas, parallel.ranks)


def _divide_cards(cards: list[str], replicas: int, ranks: int) -> list[Share]:
    names = [name for name in CARD_VARIABLES if name in os.environ]
    if len(cards) < replicas * ranks:
        source = f"{names[0]} lists" if names else "this machine has"
        raise StartupError(
            f"--data-parallel-size {replicas} needs {replicas * ranks} GPUs ({ranks} for each replica), "
            f"and {source} {len(cards)}: ask for fewer replicas or ranks, or give --device cpu"
        )
    owned = (",".join(cards[number * ranks :][:ranks]) for number in range(replicas))
    return [Share(dict.fromkeys(names or CARD_VARIABLES[1:], each), []) for each in owned]


def _visible_cards() -> list[str]:
    for name in CARD_VARIABLES:
        if name in os.environ:
            return _listed(name)
    # The other variables count within this one's list.
    count = len(_listed("ROCR_VISIBLE_DEVICES")) or _count_nvidia_cards() or _count_amd_cards()
    return list(map(str, range(count)))


def _listed(name: str) -> list[str]:
    """As for the drivers, a list ends at an entry such as -1."""
    entries = map(str.strip, os.environ.get(name, "").split(","))
    return list(itertools.takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries))


def _count_nvidia_cards() -> int:
    count = ctypes.c_uint(0)
    with contextlib.suppress(OSError):
        if (library := ctypes.CDLL("libnvidia-ml.so.1")).nvmlInit_v2() == 0:
            library.nvmlDeviceGetCount_v2(ctypes.byref(count))
            library.nvmlShutdown()
    return count.value


def _count_amd_cards() -> int:
    """A container sees all the host's in the topology, but may open only its own."""
    count = 0
    for node in AMD_NODES.glob("*/properties"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            properties = dict(map(str.split, node.read_text().splitlines()))
            is_ours = os.access(RENDER_NODES / f"renderD{properties['drm_render_minor']}", os.R_OK | os.W_OK)
            count += is_ours and int(properties["simd_count"]) > 0
    return count


def _divide_cores(replicas: int, ranks: int) -> list[Share]:
    """Each gets a run of whole cores. With fewer cores than replicas, neighbours share one."""
    cores, shares = _physical_cores(), []
    for number in range(replicas):
        first = number * len(cores) // replicas
        own = cores[first : max(first + 1, (number + 1) * len(cores) // replicas)]
        threads = max(1, int(min(len(own), _quota() / replicas)) // ranks)
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        shares.append(Share(variables, [cpu for core in own for cpu in core]))
    return shares


def _physical_cores() -> list[list[int]]:
    """The hardware threads of each, as far as this process may use them."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = str(cpu)
        with contextlib.suppress(OSError):
            siblings = (CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        cores.setdefault(siblings, []).append(cpu)
    return list(cores.values())


def _quota() -> float:
    """A container's, in cores."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No such limit, or "max".
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in files).split())
            if quota > 0:
                return quota / period
    return math.inf
