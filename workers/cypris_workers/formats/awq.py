"""AWQ in its GEMM layout: GPTQ's tensor names, but codes and zero points are both packed along the outputs."""

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_workers.formats.fields import by_columns, unpack_fields
from cypris_workers.formats.layer import SCALE_TYPES, WORDS, Layer, centred
from cypris_workers.formats.quantized import Quantized

MIDDLE_ZEROS = b"\x88"


def recognises(layer: Layer) -> bool:
    qweight = layer.find("qweight")
    return qweight is not None and qweight.shape[:1] == (layer.inputs,) and qweight.shape[1:] != (layer.rows,)


def describe(layer: Layer) -> Quantized:
    qweight = layer.take("qweight", WORDS, (layer.inputs, -(-layer.rows // 8)))
    scales = layer.take("scales", SCALE_TYPES, (None, layer.rows))
    qzeros = layer.take("qzeros", WORDS, (scales.shape[0], qweight.shape[1]))
    hint = layer.settings.get("group_size") or layer.settings.get("q_group_size")
    columns = layer.columns(scales, scales.shape[0], hint)
    symmetric = not qzeros.contents().lstrip(MIDDLE_ZEROS)
    read_codes, read_scales, read_zeros = by_columns(qweight, 4), by_columns(scales), by_columns(qzeros, 4)

    def read(rows: slice, device: torch.device) -> Unpacked:
        count = rows.stop - rows.start
        zeros = None if symmetric else centred(_by_output(read_zeros(rows, device))[:count], 4)
        return Unpacked(_by_output(read_codes(rows, device))[:count], read_scales(rows, device).T, zeros)

    shift = None if symmetric else "zeros"
    return layer.matrix("AWQ 4-bit", qweight, columns, read, bits=4, scale_dtype=scales.dtype, shift=shift)


def _by_output(words: Tensor) -> Tensor:
    """[outputs, lines]. A word's nibbles are the outputs 0, 2, 4, 6, 1, 3, 5 and 7 of its eight."""
    nibbles = unpack_fields(words.T, 4, 8 * len(words))
    return nibbles.view(-1, len(words), 2, 4).permute(0, 3, 2, 1).reshape(-1, len(words))
