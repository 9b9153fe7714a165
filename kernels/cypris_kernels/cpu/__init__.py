"""The CPU's kernels: C that the machine's own compiler builds at the first start.

Without a compiler there is no library, and the torch references run instead.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from cypris_kernels.cpu.cores import usable_cores

log = logging.getLogger(__name__)

Frozen = TypeVar("Frozen")

FOLDER = Path(__file__).parent
FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-pthread", "-fPIC", "-shared"]
PROCESSOR_FIELDS = ("model name", "flags", "CPU implementer", "CPU part", "Features")
COMPILE_SECONDS = 300
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # As in vectors.h.


def takes(tensor: Tensor) -> bool:
    return tensor.is_cpu and library() is not None


def call(kernel: str, arguments: bytes) -> int:
    """A kernel takes one struct of 8-byte fields: packing it costs a fraction of ctypes' own conversions."""
    status: int = getattr(library(), kernel)(arguments)
    return status


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def once_per_object(describe: Callable[[Frozen], bytes]) -> Callable[[Frozen], bytes]:
    """Remembers by identity, and keeps nothing alive. A small model's step is bound by the time of its calls."""
    known: dict[int, bytes] = {}

    def remembered(frozen: Frozen) -> bytes:
        if (key := id(frozen)) not in known:
            known[key] = describe(frozen)
            weakref.finalize(frozen, known.pop, key)
        return known[key]

    return remembered


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        loaded = _load()
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        log.warning("The CPU kernels could not be built, so the model runs several times slower: %s", error)
        return None
    loaded.start_threads(usable_cores())
    return loaded


def _load() -> ctypes.CDLL:
    """CC names the compiler. If it also names a processor, as in `cc -march=haswell`, that replaces this machine's."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    if not any(word.startswith(("-march=", "-mcpu=")) for word in command):
        command.append("-march=native")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cypris")
    cached = cache / f"cpu-{_fingerprint(command)}.so"
    with contextlib.suppress(OSError):  # It is missing, or damaged.
        return ctypes.CDLL(str(cached))
    with _scratch_folder(cache) as folder:
        built = Path(folder, cached.name)
        _compile(command, built)
        loaded = ctypes.CDLL(str(built))
        with contextlib.suppress(OSError):
            built.replace(cached)  # At one stroke, so another process sees all of it or nothing.
        return loaded


def _fingerprint(command: list[str]) -> str:
    """A home folder may be shared by machines with different processors."""
    processor = {line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(PROCESSOR_FIELDS)}
    sources = [path.read_text() for path in sorted(FOLDER.glob("*.[ch]"))]
    return hashlib.sha256(repr((command, sorted(processor), sources)).encode()).hexdigest()[:32]


def _scratch_folder(cache: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=cache)
    except OSError:  # With a read-only home, every start compiles.
        return tempfile.TemporaryDirectory()


def _compile(command: list[str], target: Path) -> None:
    words = [*command, *map(str, sorted(FOLDER.glob("*.c"))), "-lm", "-o", str(target)]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS)
    if result.returncode:
        reasons = [line for line in result.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {reasons[0] if reasons else f'exit status {result.returncode}'}")
