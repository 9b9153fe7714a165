"""gpt-oss's MXFP4 stacks of experts: blocks of 32 floats of 4 bits, each block with a power of two as its scale."""

import torch
from torch import Tensor

from cypris_kernels.packed.layout import FLOAT4, Unpacked
from cypris_workers.formats.columns import arrange_evenly
from cypris_workers.formats.fields import unpack_fields
from cypris_workers.formats.layer import Layer
from cypris_workers.formats.quantized import Quantized

BLOCK = 32


def recognises(layer: Layer, stack: str) -> bool:
    return layer.has_any(f"{stack}_blocks", f"{stack}_scales")


def describe(layer: Layer, stack: str, count: int) -> Quantized:
    grid = count, layer.rows // count, -(-layer.inputs // BLOCK)
    blocks = layer.take(f"{stack}_blocks", [torch.uint8], (*grid, BLOCK // 2))
    exponents = layer.take(f"{stack}_scales", [torch.uint8], grid)

    def read(rows: slice, device: torch.device) -> Unpacked:
        codes, powers = (part.read().reshape(layer.rows, -1)[rows].to(device) for part in (blocks, exponents))
        return Unpacked(unpack_fields(codes, 4, layer.inputs), powers_of_two(powers))

    columns = arrange_evenly(layer.inputs, BLOCK)
    return layer.matrix("MXFP4", blocks, columns, read, bits=4, scale_dtype=torch.bfloat16, kind="table", table=FLOAT4)


def powers_of_two(exponents: Tensor) -> Tensor:
    """They have bfloat16's bias. The least, 2 ** -127, becomes 0."""
    return (exponents.to(torch.int16) << 7).view(torch.bfloat16)
