"""The call into lora.c."""

import struct
from typing import TYPE_CHECKING

from torch import Tensor

from cypris_kernels.cpu import TYPES, call
from cypris_kernels.cpu.layer import activate_cpu

if TYPE_CHECKING:
    from cypris_kernels.lora.slots import Selection, Site

_LOW_RANK = struct.Struct("5q 7q 3q")


def add_low_rank_cpu(out: Tensor, x: Tensor, site: "Site", selection: "Selection", gated: bool) -> Tensor:
    weights, directory, parts = selection.slots.weights, selection.slots.directory, len(site.outputs)
    assert out.is_contiguous() and x.is_contiguous() and out.dtype == x.dtype == weights.dtype
    assert len(x) == len(selection.token_slots)
    tensors = map(Tensor.data_ptr, (out, x, weights, directory, selection.token_slots))
    sizes = len(x), weights.shape[1], directory.shape[1], site.entry, site.inputs, parts
    call("add_low_rank", _LOW_RANK.pack(*tensors, TYPES[x.dtype], *sizes, *(*site.outputs, 0, 0)[:3]))
    return activate_cpu(out, "silu", gated=True) if gated else out
