"""SqueezeLLM: 4-bit codes packed as in GPTQ, which pick from a table of each output's own."""

import torch

from cypris_kernels.packed.layout import Unpacked
from cypris_proto.errors import StartupError
from cypris_workers.formats.columns import arrange_evenly
from cypris_workers.formats.fields import by_columns, unpack_fields, words_for
from cypris_workers.formats.layer import SCALE_TYPES, WORDS, Layer
from cypris_workers.formats.quantized import Quantized


def recognises(layer: Layer) -> bool:
    labelled = layer.settings.get("quant_method") == "squeezellm" or "wbits" in layer.settings
    return layer.has_any("lookup_table") or (labelled and layer.has_any("qweight") and not layer.has_any("scales"))


def describe(layer: Layer) -> Quantized:
    if outliers := layer.find("vals") or layer.find("full_rows"):
        raise StartupError(f"{outliers} holds sparse outliers: only dense SqueezeLLM is supported")
    if (found := layer.find("lookup_table")) and found.shape == (layer.rows, 8):
        raise StartupError(f"{found} is for 3-bit codes: only 4-bit SqueezeLLM is supported")
    tables = layer.take("lookup_table", SCALE_TYPES, (layer.rows, 16))
    qweight = layer.take("qweight", WORDS, (words_for(layer.inputs, 4), layer.rows))
    read_codes = by_columns(qweight)

    def read(rows: slice, device: torch.device) -> Unpacked:
        codes = unpack_fields(read_codes(rows, device).T, 4, layer.inputs)
        return Unpacked(codes, torch.ones(len(codes), 1, device=device), tables=tables.read()[rows].to(device))

    columns = arrange_evenly(layer.inputs, layer.inputs)
    return layer.matrix("SqueezeLLM 4-bit", qweight, columns, read, bits=4, scale_dtype=tables.dtype, kind="row tables")
