"""Chooses the device, and says how much memory there is."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec.structs import replace

from cypris_kernels.cpu.cores import control_groups, usable_cores
from cypris_proto.config import ModelConfig
from cypris_proto.description import Device
from cypris_proto.errors import StartupError

OLDEST_CARD = (8, 0)


def choose_device(options: ModelConfig, local_rank: int = 0) -> torch.device:
    """Call it before anything touches a card. With more ranks than cards, they share."""
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(f"--device cuda, but torch {torch.__version__} sees no GPU")
    if index := local_rank % torch.cuda.device_count():
        _make_current(index)
    if torch.cuda.get_device_capability() < OLDEST_CARD:
        raise StartupError(
            f"the {torch.cuda.get_device_name()} is older than the kernels support (compute capability 8.0): "
            "use --device cpu"
        )
    return torch.device("cuda", torch.cuda.current_device())


def _make_current(index: int) -> None:
    """In this thread and all later ones. CUDA starts each thread on card 0, where it would make a second context."""

    def at_first_call(*_: object) -> None:
        sys.setprofile(None)
        torch.cuda.set_device(index)

    torch.cuda.set_device(index)
    threading.setprofile(at_first_call)


def divide_cores(local_rank: int, local_ranks: int) -> None:
    """Before the CPU kernels start their threads, which spin. OMP_NUM_THREADS, if set, is for each rank."""
    if local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(range(local_rank, usable_cores(), local_ranks))))


def describe_device(device: torch.device) -> Device:
    if device.type != "cuda":
        return _describe_machine()
    (free, total), properties = torch.cuda.mem_get_info(device), torch.cuda.get_device_properties(device)
    return Device("cuda", properties.name, str(properties.uuid), total, free)


def describe_host() -> Device:
    """Within a container's limit, since what is pinned there cannot be reclaimed."""
    machine = _describe_machine()
    return replace(machine, free_bytes=max(0, min([machine.free_bytes, *_room_in_control_groups()])))


def _room_in_control_groups() -> Iterator[int]:
    for folder, is_new in control_groups():
        with contextlib.suppress(OSError, ValueError, KeyError):  # No such limit, or "max".
            limit = int((folder / ("memory.max" if is_new else "memory.limit_in_bytes")).read_text())
            held = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield limit - sum(
                int(held[kind]) for kind in (("anon", "shmem") if is_new else ("total_rss", "total_shmem"))
            )


def _describe_machine() -> Device:
    kib = {name: int(value) for name, value, *_ in map(str.split, Path("/proc/meminfo").read_text().splitlines())}
    return Device("cpu", "the CPU", socket.gethostname(), 1024 * kib["MemTotal:"], 1024 * kib["MemAvailable:"])
