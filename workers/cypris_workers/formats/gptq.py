"""GPTQ: codes packed along the inputs, zero points packed along the outputs, and each input's group."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_proto.errors import StartupError
from cypris_workers.formats.fields import by_columns, unpack_fields, words_for
from cypris_workers.formats.layer import SCALE_TYPES, Layer, Settings, as_codes, centred
from cypris_workers.formats.quantized import Quantized

WIDTHS = (4, 8, 2, 3)
WORD_TYPES = (torch.int32, torch.int16, torch.int8, torch.int64)
# What older releases of GPTQModel subtract from every three words of 3-bit zeros, meaning one from each field.
FAULTY_ONES = (0x24924924, 0x92492492 - 2**32, 0x49249249)

Decoder = Callable[[Tensor], Tensor]  # From lines of qzeros to all their zero points, as uint8.


def recognises(layer: Layer) -> bool:
    return layer.has_any("qweight", "qzeros", "scales", "g_idx")


def describe(layer: Layer) -> Quantized:
    settings = _own_settings(layer)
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

    words = qzeros.read()
    decode = _choose_decoder(settings, words, bits)
    symmetric = _is_symmetric(settings, words, bits, layer.rows, decode)
    read_codes, read_scales, read_zeros = by_columns(qweight), by_columns(scales), by_columns(qzeros, bits)

    def read(rows: slice, device: torch.device) -> Unpacked:
        codes = unpack_fields(read_codes(rows, device).T, bits, layer.inputs)
        zeros = None if symmetric else centred(decode(read_zeros(rows, device))[:, : len(codes)], bits).T
        return Unpacked(as_codes(codes, bits), read_scales(rows, device).T, zeros)

    shift = None if symmetric else "zeros"
    return layer.matrix(f"GPTQ {bits}-bit", qweight, columns, read, bits=bits, scale_dtype=scales.dtype, shift=shift)


def _own_settings(layer: Layer) -> Settings:
    """The first rule of `dynamic` that matches the layer overrides the common settings."""
    rules = layer.settings.get("dynamic")
    for pattern, overrides in rules.items() if isinstance(rules, dict) else ():
        try:
            if re.match(pattern.removeprefix("+:").removeprefix("-:"), layer.name):
                return {**layer.settings, **(overrides if isinstance(overrides, dict) else {})}
        except re.error as error:
            raise StartupError(f"the dynamic rule {pattern!r} of the GPTQ config is not valid: {error}") from None
    return layer.settings


def _choose_decoder(settings: Settings, words: Tensor, bits: int) -> Decoder:
    """Version 1 stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0 borrows."""

    def as_stored(lines: Tensor) -> Tensor:
        return _all_fields(lines, bits)

    def by_field(lines: Tensor) -> Tensor:
        return (as_stored(lines) + 1) & ((1 << bits) - 1)

    def by_word(lines: Tensor) -> Tensor:
        return as_stored(lines + (2 ** (8 * lines.itemsize) - 1) // (2**bits - 1))

    def by_faulty_word(lines: Tensor) -> Tensor:
        return as_stored(lines + lines.new_tensor(FAULTY_ONES).repeat(lines.shape[1])[: lines.shape[1]])

    def spread(decode: Decoder) -> float:
        return float((decode(words[:4]) - 3.5).abs().mean())

    if str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2":
        return as_stored
    if "gptqmodel" not in str(settings.get("meta")).lower():
        return by_field
    if bits != 3:
        return by_word
    # Real zeros lie near the middle code, and the wrong one of these two moves a third of them far from it.
    return (
        by_faulty_word if words.dtype == torch.int32 and spread(by_faulty_word) < 0.7 * spread(by_field) else by_field
    )


def _is_symmetric(settings: Settings, words: Tensor, bits: int, rows: int, decode: Decoder) -> bool:
    if not (words == words[0]).all():
        return False
    # Where every zero is the middle code under the other version, the file is symmetric and its label is wrong.
    stored, middle = _all_fields(words[:1], bits), 2 ** (bits - 1)
    readings = [decode(words[:1]), *([stored, stored + 1] if settings.get("sym", True) else [])]
    return any((zeros[:, :rows] == middle).all() for zeros in readings)


def _all_fields(words: Tensor, bits: int) -> Tensor:
    return unpack_fields(words, bits, 8 * words.itemsize * words.shape[1] // bits)
