"""GPTQ: codes packed along the inputs, zero points packed along the outputs, and each input's group."""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.fields import by_columns, unpack_fields, words_for
from cypris_workers.formats.layer import SCALE_TYPES, Layer, Settings, as_codes, centred
from cypris_workers.formats.quantized import Quantized

WIDTHS = (4, 8, 2, 3)
WORD_TYPES = (torch.int32, torch.int16, torch.int8, torch.int64)
# What older releases of GPTQModel subtract from every three words of 3-bit zeros, meaning one from each field.
FAULTY_ONES = (0x24924924, 0x92492492 - 2**32, 0x49249249)

Decoder = Callable[[Tensor, int], Tensor]  # From lines of qzeros and their bits to all their zero points, as uint8.


def recognises(layer: Layer) -> bool:
    return layer.has_any("qweight", "qzeros", "scales", "g_idx")


def describe(layer: Layer) -> Quantized:
    _, settings = find_rule(layer)
    qweight = layer.take("qweight", WORD_TYPES, (None, layer.rows))
    bits = next((bits for bits in WIDTHS if words_for(layer.inputs, bits, qweight.dtype) == qweight.shape[0]), None)
    if bits is None:
        raise layer.misshapen(qweight, "codes of 2, 3, 4 or 8 bits")
    scales = layer.take("scales", SCALE_TYPES, (None, layer.rows))
    groups = scales.shape[0]
    qzeros = layer.take("qzeros", [qweight.dtype], (groups, words_for(layer.rows, bits, qweight.dtype)))
    shuffled = settings.get("desc_act") and groups > 1
    index = "g_idx" if shuffled or layer.find("g_idx") else None
    columns = layer.columns(scales, groups, settings.get("group_size"), index)
    if layer.find("B") and layer.find("s"):
        layer.drop("B", "s", "workspace")  # The same weights again, as Marlin has them.

    decode = _choose_decoder(settings, qzeros, bits)
    symmetric = _is_symmetric(settings, qzeros, bits, layer.rows, decode)
    read_codes, read_scales, read_zeros = by_columns(qweight), by_columns(scales), by_columns(qzeros, bits)

    def read(rows: slice, device: torch.device) -> Unpacked:
        codes = unpack_fields(read_codes(rows, device).T, bits, layer.inputs)
        zeros = None if symmetric else centred(decode(read_zeros(rows, device), bits)[:, : len(codes)], bits).T
        return Unpacked(as_codes(codes, bits), read_scales(rows, device).T, zeros)

    shift = None if symmetric else "zeros"
    return layer.matrix(f"GPTQ {bits}-bit", qweight, columns, read, bits=bits, scale_dtype=scales.dtype, shift=shift)


def find_rule(layer: Layer) -> tuple[str, Settings]:
    """The first pattern of `dynamic` that matches the layer, if any, and the settings with its overrides."""
    rules = layer.settings.get("dynamic")
    for pattern, overrides in rules.items() if isinstance(rules, dict) else ():
        try:
            if re.match(pattern.removeprefix("+:").removeprefix("-:"), layer.name):
                return pattern, {**layer.settings, **(overrides if isinstance(overrides, dict) else {})}
        except re.error as error:
            raise StartupError(f"the dynamic rule {pattern!r} of the GPTQ config is not valid: {error}") from None
    return "", layer.settings


def _choose_decoder(settings: Settings, qzeros: Stored, bits: int) -> Decoder:
    """Version 1 stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0 borrows."""

    def spread(decode: Decoder) -> float:
        return float((decode(qzeros.read()[:4], bits) - 3.5).abs().mean())

    if str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2":
        return _as_stored
    if "gptqmodel" not in str(settings.get("meta")).lower():
        return _by_field
    if bits != 3:
        return _by_word
    # Real zeros lie near the middle code, and the wrong one of these two moves a third of them far from it.
    is_faulty = qzeros.dtype == torch.int32 and spread(_by_faulty_word) < 0.7 * spread(_by_field)
    return _by_faulty_word if is_faulty else _by_field


def _as_stored(lines: Tensor, bits: int) -> Tensor:
    return unpack_fields(lines, bits, 8 * lines.itemsize * lines.shape[1] // bits)


def _by_field(lines: Tensor, bits: int) -> Tensor:
    return (_as_stored(lines, bits) + 1) & ((1 << bits) - 1)


def _by_word(lines: Tensor, bits: int) -> Tensor:
    return _as_stored(lines + (2 ** (8 * lines.itemsize) - 1) // (2**bits - 1), bits)


def _by_faulty_word(lines: Tensor, bits: int) -> Tensor:
    return _as_stored(lines + lines.new_tensor(FAULTY_ONES).repeat(lines.shape[1])[: lines.shape[1]], bits)


def _is_symmetric(settings: Settings, qzeros: Stored, bits: int, rows: int, decode: Decoder) -> bool:
    words, groups = qzeros.contents(), qzeros.shape[0]
    line = words[: len(words) // groups]
    # Where every zero is the middle code under the other version, the file is symmetric and its label is wrong.
    decoders = (decode, _as_stored, _by_field) if settings.get("sym", True) else (decode,)
    return words == line * groups and any(_is_middle(line, qzeros.dtype, bits, rows, each) for each in decoders)


@functools.lru_cache(32)
def _is_middle(line: bytes, dtype: torch.dtype, bits: int, rows: int, decode: Decoder) -> bool:
    zeros = decode(torch.frombuffer(bytearray(line), dtype=dtype)[None], bits)
    return bool((zeros[:, :rows] == 2 ** (bits - 1)).all())
