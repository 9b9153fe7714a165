"""Writes quantized checkpoints from the formats' descriptions, sharing nothing with the code that reads them.

A packer takes a layer's rows and inputs, and draws its codes and scales. It returns the tensors by suffix, and the
float32 weights that they stand for.
"""

import json
import math

import numpy
import torch
from safetensors.torch import save_file

from tests.support.models import edit_json, write_tiny_model

STD = 0.08  # Roughly, of the weights.
EVEN = {"hidden_size": 128, "intermediate_size": 320}
ODD = {"hidden_size": 72, "intermediate_size": 300}  # No whole blocks, groups or words.
EVENS_FIRST = [0, 2, 4, 6, 1, 3, 5, 7]


def write_quantized(folder, packer, settings, shape=EVEN, ends=()):
    """Returns the transformers model with the weights that the files stand for.

    `packer` may be a dict by the ends of layers' names; others stay plain. `ends` adds the head or the embedding.
    """
    model = write_tiny_model(folder, **shape)
    tensors = {}
    for name, parameter in model.named_parameters():
        layer = name.removesuffix(".weight")
        own = packer if callable(packer) else next((p for end, p in packer.items() if layer.endswith(end)), None)
        if own and layer.endswith(("_proj", *ends)):
            parts, weights = own(*parameter.shape)
            tensors |= {f"{layer}.{suffix}": part.contiguous() for suffix, part in parts.items()}
        else:
            tensors[name] = weights = (parameter * (STD / 0.2 if parameter.dim() == 2 else 1)).half()
        parameter.copy_(weights)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", dtype="float16", quantization_config=settings or ...)
    return model


def bit_stream(values, bits, word="<i4"):
    """Each line's values end to end, the first in the lowest bits."""
    lines = (values.numpy()[:, :, None] >> numpy.arange(bits) & 1).reshape(len(values), -1)
    lines = numpy.pad(lines, [(0, 0), (0, -lines.shape[1] % (8 * numpy.dtype(word).itemsize))])
    return torch.from_numpy(numpy.packbits(lines, axis=1, bitorder="little").copy().view(word))


def draw_scales(*shape, spread, dtype=torch.float16):
    return ((torch.rand(shape) + 0.5) * STD / spread).to(dtype)


def draw_integers(rows, inputs, bits, group_of, symmetric, dtype=torch.float16):
    """Unsigned codes, zeros and scales, each with a line to a row, and their weights."""
    groups = int(group_of.max()) + 1
    codes = torch.randint(2**bits, (rows, inputs))
    zeros = torch.full((rows, groups), 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, (rows, groups))
    scales = draw_scales(rows, groups, spread=2**bits / 3, dtype=dtype)
    return codes, zeros, scales, (codes - zeros[:, group_of]) * scales.float()[:, group_of]


def draw_groups(inputs, group, order=None):
    """`order` is "own", "shared" by layers of one width, or "uneven"."""
    runs = torch.arange(inputs) // (inputs if group == -1 else group)
    if order == "uneven":
        return (torch.rand(inputs) ** 2 * (runs[-1] + 1)).long()
    generator = torch.Generator().manual_seed(inputs) if order == "shared" else None
    return runs[torch.randperm(inputs, generator=generator)] if order else runs


def gptq(bits=4, group=32, symmetric=True, order=None, zeros="v1", index=True, word="<i4"):
    def pack(rows, inputs):
        group_of = draw_groups(inputs, group, order)
        codes, points, scales, weights = draw_integers(rows, inputs, bits, group_of, symmetric)
        qzeros = bit_stream((points.T - int(zeros == "v1")) % 2**bits, bits, word)
        if zeros == "v1 by word":
            words = [0x24924924, 0x92492492, 0x49249249] if bits == 3 else [0xFFFFFFFF // (2**bits - 1)]
            qzeros = (qzeros - torch.tensor(words).repeat(qzeros.shape[1] // len(words))).int()
        parts = {"qweight": bit_stream(codes, bits, word).T, "qzeros": qzeros, "scales": scales.T}
        return parts | ({"g_idx": group_of.int()} if index else {}), weights

    return pack


def awq(group=32, symmetric=False):
    def along_outputs(values):
        return bit_stream(values.T.unflatten(1, (-1, 8))[:, :, EVENS_FIRST].flatten(1), 4)

    def pack(rows, inputs):
        codes, zeros, scales, weights = draw_integers(rows, inputs, 4, draw_groups(inputs, group), symmetric)
        return {"qweight": along_outputs(codes), "qzeros": along_outputs(zeros), "scales": scales.T}, weights

    return pack


def tiled(codes, inputs_of_thread, nibble_order):
    """Each of 32 threads gets a word of each of four 16 by 16 squares: four inputs of two outputs."""
    places = []
    for thread in range(32):
        for square in range(4):
            own = [(k, 16 * square + thread // 4 + half) for half in (0, 8) for k in inputs_of_thread(thread % 4)]
            places += [own[nibble] for nibble in nibble_order]
    k, n = torch.tensor(places).T
    tiles = codes.T.unflatten(1, (-1, 64)).unflatten(0, (-1, 16)).transpose(1, 2)
    return bit_stream(tiles[:, :, k, n].flatten(1), 4)


def shuffled(scales):
    if scales.shape[1] == 1:
        order = [2 * (p // 8) + 8 * (p % 8 // 2) + p % 2 for p in range(32)]
    else:
        order = [p // 8 + 8 * (p % 8) for p in range(64)]
    return scales.T.unflatten(1, (-1, len(order)))[:, :, order].flatten(1)


def marlin_form(codes, scales):
    return {"B": tiled(codes, lambda t: (2 * t, 2 * t + 1, 2 * t + 8, 2 * t + 9), EVENS_FIRST), "s": shuffled(scales)}


def marlin(group):
    def pack(rows, inputs):
        codes, _, scales, weights = draw_integers(rows, inputs, 4, draw_groups(inputs, group), True)
        return marlin_form(codes, scales), weights

    return pack


def qqq(group):
    def pack(rows, inputs):
        channels = draw_scales(rows, 1, spread=80, dtype=torch.float32)
        signed = torch.randint(-8, 8, (rows, inputs))
        if group == -1:
            codes, order, groups, factors = signed % 16, [4, 0, 5, 1, 6, 2, 7, 3], torch.empty(0).half(), 16
        else:
            scales = (torch.rand(rows, inputs // group) * 8 + 8).half()
            codes, order, groups, factors = signed + 8, EVENS_FIRST, shuffled(scales), scales.float()
            factors = factors.repeat_interleave(group, 1)
        tiles = tiled(codes, lambda t: range(4 * t, 4 * t + 4), order)
        return {"B": tiles, "s_channel": shuffled(channels), "s_group": groups}, signed * factors * channels

    return pack


def squeezellm(rows, inputs):
    codes, tables = torch.randint(16, (rows, inputs)), (torch.randn(rows, 16) * STD).half()
    return {"qweight": bit_stream(codes, 4).T, "lookup_table": tables}, tables.float().gather(1, codes)


def pack_quantized(bits=4, group=32, symmetric=True, order=None):
    def pack(rows, inputs):
        group_of = draw_groups(inputs, group, order)
        codes, zeros, scales, weights = draw_integers(rows, inputs, bits, group_of, symmetric, torch.bfloat16)
        parts = {"packed": bit_stream(codes, bits), "scale": scales, "shape": torch.tensor([rows, inputs])}
        parts |= {} if symmetric else {"zero_point": bit_stream(zeros.T, bits).T}
        parts |= {"g_idx": group_of.int()} if order else {}
        return {f"weight_{suffix}": part for suffix, part in parts.items()}, weights

    return pack


def eight_bits(dtype, block=(1, None), scale="weight_scale", static=False, symmetric=True, divide=False):
    """`block` is the outputs and inputs that share a scale, where None is all of them."""

    def pack(rows, inputs):
        height, width = block[0] or rows, block[1] or inputs
        codes = (torch.randn(rows, inputs) * 40).clamp(-127, 127).to(dtype)
        scales = draw_scales(math.ceil(rows / height), math.ceil(inputs / width), spread=40, dtype=torch.float32)
        zeros = torch.randint(-20, 20, scales.shape, dtype=torch.int8) * (not symmetric)
        each = (torch.arange(rows)[:, None] // height, torch.arange(inputs) // width)
        parts = {"weight": codes, scale: scales.squeeze() if block == (None, None) else scales}
        parts |= {scale: 1 / parts[scale]} if divide else {}
        parts |= {"input_scale": torch.tensor(0.1)} if static else {}
        parts |= {} if symmetric else {"weight_zero_point": zeros}
        return parts, (codes.float() - zeros[each]) * scales[each]

    return pack


def bitsandbytes(kind="nf4", block=64, nested=False, storage=torch.uint8):
    table = torch.linspace(-1, 1, 16) ** 3 if kind == "nf4" else torch.linspace(1, -1, 16)

    def pack(rows, inputs):
        codes, blocks = torch.randint(16, (rows * inputs,)), math.ceil(rows * inputs / block)
        state = {"quant_type": kind, "blocksize": block, "dtype": "float16", "shape": [rows, inputs]}
        peaks = draw_scales(blocks, spread=0.5, dtype=torch.float32)
        parts = {"absmax": peaks, "quant_map": table.clone()}
        if nested:
            parts["absmax"] = torch.randint(256, (blocks,), dtype=torch.uint8)
            parts["nested_quant_map"] = torch.linspace(-1, 1, 256)
            parts["nested_absmax"] = draw_scales(math.ceil(blocks / 256), spread=2, dtype=torch.float32)
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 2 * STD}
            peaks = parts["nested_quant_map"][parts["absmax"].long()]
            peaks = peaks * parts["nested_absmax"][torch.arange(blocks) // 256] + 2 * STD
        parts[f"quant_state.bitsandbytes__{kind}"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        weight = (codes[0::2] * 16 + codes[1::2]).to(torch.uint8).view(storage)[:, None]
        weights = (table[codes] * peaks[torch.arange(len(codes)) // block]).view(rows, inputs)
        return {"weight": weight} | {f"weight.{suffix}": part for suffix, part in parts.items()}, weights

    return pack


def bitsandbytes_int8(rows, inputs):
    codes = torch.randint(-127, 128, (rows, inputs), dtype=torch.int8)
    peaks = draw_scales(rows, spread=0.6, dtype=torch.float32)
    parts = {"weight": codes, "SCB": peaks, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, codes * peaks[:, None] / 127


def with_zero_bias(packer):
    def pack(rows, inputs):
        parts, weights = packer(rows, inputs)
        return parts | {"bias": torch.zeros(rows).half()}, weights

    return pack
