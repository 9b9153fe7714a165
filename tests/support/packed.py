"""Random packed matrices of every layout."""

import pytest
import torch

from cypris_kernels import card
from cypris_kernels.packed.layout import FLOAT4, STEP, UNUSED, Layout, Packed, Unpacked

MXFP4 = {"bits": 4, "kind": "table", "table": FLOAT4}
FORMS = [
    *({"bits": bits, "shift": shift} for bits in (2, 3, 4, 5, 6) for shift in (None, "zeros", "offsets")),
    *({"bits": bits, "shift": None, "stepped": True} for bits in (3, 6)),
    *({"bits": bits, "shift": "offsets", "stepped": True} for bits in (2, 4, 5)),
    {"bits": 4, "shift": "zeros", "stepped": True},
    {"bits": 8},
    {"bits": 8, "shift": "zeros"},
    {"bits": 8, "kind": "float8"},
    {"bits": 4, "kind": "table", "table": tuple((n - 7.3) ** 3 / 50 for n in range(16))},
    {"bits": 4, "kind": "table", "table": tuple((n - 7.3) ** 3 / 50 for n in range(16)), "stepped": True},
    {"bits": 4, "kind": "row tables"},
    MXFP4,
    MXFP4 | {"table": tuple(2 * entry for entry in FLOAT4)},  # As GGUF has it.
]

hopper_only = pytest.mark.skipif(not card.current().hopper, reason="needs a Hopper card")


def name_of(form):
    return "-".join(str(form[key]) for key in form if key != "table")


def random_packed(rows, inputs, columns, group, scale_dtype=torch.float16, **form):
    layout = Layout(inputs=inputs, columns=columns, group=group, scale_dtype=scale_dtype, **form)
    order = torch.cat([torch.arange(inputs), torch.full((columns - inputs,), UNUSED)])[torch.randperm(columns)]
    weight = Packed.empty(layout, rows, order if columns > inputs else None, torch.get_default_device())
    codes = torch.randint(2**layout.bits, (rows, columns), dtype=torch.uint8)
    if layout.kind == "float8":
        codes[codes & 127 == 127] = 0  # NaN
    scales, offsets = torch.randn(2, rows, layout.groups) / 2**layout.bits / (200 if layout.stepped else 10)
    shifts = {None: None, "zeros": torch.randint(-3, 4, scales.shape), "offsets": offsets}[layout.shift]
    steps = torch.randint(256, (rows, columns // STEP)) if layout.stepped else None
    weight.write(Unpacked(codes, scales, shifts, steps, torch.randn(rows, 16) if layout.kind == "row tables" else None))
    return weight
