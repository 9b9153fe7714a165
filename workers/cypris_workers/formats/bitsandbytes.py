"""bitsandbytes: 4-bit codes into a table, in blocks that run on across rows; int8 by output; and making nf4 at load."""

from collections.abc import Callable
from math import gcd, inf, prod

import msgspec
import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Positive
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.columns import arrange_evenly
from cypris_workers.formats.layer import SCALE_TYPES, Layer
from cypris_workers.formats.quantized import Quantized

STATE = "weight.quant_state.bitsandbytes__"
STORAGE_TYPES = (torch.uint8, torch.int8, *SCALE_TYPES)  # The same bytes, whichever it is.
NF4_BLOCK = 64
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class State(msgspec.Struct):
    blocksize: Positive
    shape: tuple[int, ...]
    nested_blocksize: Positive | None = None
    nested_offset: float = 0


def recognises(layer: Layer) -> bool:
    return _is_four_bit(layer) or layer.has_any("SCB", "weight_format")


def describe(layer: Layer) -> Quantized:
    return _describe_four_bit(layer) if _is_four_bit(layer) else _describe_int8(layer)


def quantize(layer: Layer, weight: Stored) -> Quantized:
    """To nf4, in blocks that end with their row."""
    table = torch.tensor(NF4)

    def read(rows: slice, device: torch.device) -> Unpacked:
        values = torch.nn.functional.pad(weight.read()[rows].to(device), (0, -layer.inputs % NF4_BLOCK))
        blocks = values.to(torch.float32, copy=True).contiguous().unflatten(1, (-1, NF4_BLOCK))
        peaks = torch.linalg.vector_norm(blocks, inf, dim=2, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        codes = torch.bucketize(blocks.div_(peaks), ((table[1:] + table[:-1]) / 2).to(device), out_int32=True)
        return Unpacked(codes.to(torch.uint8).flatten(1)[:, : layer.inputs], peaks[:, :, 0])

    name, columns = "bitsandbytes nf4 (quantized while loading)", arrange_evenly(layer.inputs, NF4_BLOCK)
    return layer.matrix(name, weight, columns, read, bits=4, scale_dtype=torch.float32, kind="table", table=NF4)


def _is_four_bit(layer: Layer) -> bool:
    return layer.has_any("weight.absmax", "weight.quant_map", STATE + "nf4", STATE + "fp4")


def _describe_four_bit(layer: Layer) -> Quantized:
    kind = "fp4" if layer.has_any(STATE + "fp4") else "nf4"
    state, weight = _take_state(layer, kind), layer.take("weight", STORAGE_TYPES)
    if prod(weight.shape) * weight.dtype.itemsize != (size := -(-layer.rows * layer.inputs // 2)):
        raise layer.misshapen(weight, f"{size} bytes")
    table = tuple(layer.take("weight.quant_map", SCALE_TYPES, (16,)).read().tolist())
    read_peaks = _take_peaks(layer, state)
    group = gcd(layer.inputs, state.blocksize)  # No run of this many inputs has two blocks in it.

    def read(rows: slice, device: torch.device) -> Unpacked:
        first, end = rows.start * layer.inputs, rows.stop * layer.inputs
        pairs = weight.read().reshape(-1).view(torch.uint8)[first // 2 : -(-end // 2)].to(device)
        codes = torch.stack([pairs >> 4, pairs & 15], dim=1).view(-1)[: end - first].view(-1, layer.inputs)
        blocks = torch.arange(first, end, group, device=device) // state.blocksize
        return Unpacked(codes, read_peaks(blocks).view(len(codes), -1))

    name, columns = f"bitsandbytes {kind}", arrange_evenly(layer.inputs, group)
    return layer.matrix(name, weight, columns, read, bits=4, scale_dtype=torch.float32, kind="table", table=table)


def _take_state(layer: Layer, kind: str) -> State:
    stored = layer.take(STATE + kind, [torch.uint8], (None,))
    try:
        state = msgspec.json.decode(bytes(stored.read().tolist()), type=State)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{stored} is damaged: {error}") from None
    if state.shape != (layer.rows, layer.inputs):
        shapes = f"{list(state.shape)}, but the config implies {[layer.rows, layer.inputs]}"
        raise StartupError(f"{stored} gives the shape {shapes}")
    return state


def _take_peaks(layer: Layer, state: State) -> Callable[[Tensor], Tensor]:
    """A function from blocks to their scales. With double quantization, those are 8-bit codes into a table."""
    count, run = -(-layer.rows * layer.inputs // state.blocksize), state.nested_blocksize
    peaks = layer.take("weight.absmax", [torch.uint8] if run else SCALE_TYPES, (count,))
    if not run:
        return lambda blocks: _pick(peaks, blocks)
    table = layer.take("weight.nested_quant_map", SCALE_TYPES, (256,))
    scales = layer.take("weight.nested_absmax", SCALE_TYPES, (-(-count // run),))
    return lambda blocks: _pick(table, _pick(peaks, blocks).int()) * _pick(scales, blocks // run) + state.nested_offset


def _pick(stored: Stored, places: Tensor) -> Tensor:
    return stored.read().to(places.device)[places]


def _describe_int8(layer: Layer) -> Quantized:
    weight = layer.take("weight", [torch.int8], (layer.rows, layer.inputs))
    peaks = layer.take("SCB", SCALE_TYPES, (layer.rows,))
    if (order := layer.find("weight_format")) and order.read().any():
        raise StartupError(f"{order} names a tiled order of one GPU generation: only row order is supported")
    layer.drop("weight_format")

    def read(rows: slice, device: torch.device) -> Unpacked:
        scales = peaks.read()[rows, None].to(device).float() / 127
        return Unpacked(weight.read()[rows].to(device).view(torch.uint8), scales)

    columns = arrange_evenly(layer.inputs, layer.inputs)
    return layer.matrix("bitsandbytes int8", weight, columns, read, bits=8, scale_dtype=torch.float32)
