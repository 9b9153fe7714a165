"""What kernels need to know about the card, and programmatic dependent launch."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Card:
    architecture: str
    multiprocessors: int
    shared_bytes: int  # The most that one program may take.

    @property
    def nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def converts_float8(self) -> bool:
        return self.nvidia and int(self.architecture.removeprefix("sm_")) >= 89

    @property
    def hopper(self) -> bool:
        """Later architectures have its features too, but none of them has been measured."""
        return self.architecture == "sm_90"


RTX_3090 = Card("sm_86", multiprocessors=82, shared_bytes=99 * 1024)


@functools.cache
def current() -> Card:
    """The card in use. With none, as under Triton's interpreter, the most modest one that we support."""
    if not torch.cuda.is_available():
        return RTX_3090
    driver = triton.runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(torch.cuda.current_device())
    architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Card(architecture, properties["multiprocessor_count"], properties["max_shared_mem"])


def early_launch() -> dict[str, bool]:
    """Launch arguments for a kernel that calls `await_inputs`."""
    return {"EARLY": True, "launch_pdl": True} if current().hopper else {"EARLY": False}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Let the next kernel start, then wait for all earlier ones.

    Every program must call this. Before it, a program may write nothing, and may read only what no
    kernel of this package writes: weights, positions, page tables and work lists. Anything else is a
    silent race.
    """
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask NVIDIA's L2 cache for the 128 bytes at each pointer. It is no read, so it may precede `await_inputs`."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )
