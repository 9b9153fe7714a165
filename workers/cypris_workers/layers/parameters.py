"""How parameters map to checkpoint tensors, and get their memory. By default one is the tensor of the same name."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from cypris_kernels.packed.layout import Packed
from cypris_workers.formats.quantized import Quantized


def blank(*shape: int) -> nn.Parameter:
    """A parameter with no memory yet: models are built on the meta device, and placed once they are known to fit."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Matrix(nn.Module):
    """A layer with a weight matrix. Its rows, and those of its parameters, are those of its parts in turn."""

    def __init__(self, inputs: int, parts: Mapping[str, int]) -> None:
        """`parts` has the rows of sibling layers in the checkpoint, by name. The layer itself is named ""."""
        super().__init__()
        self.inputs, self.parts = inputs, parts
        self.stack: list[Tensor | Packed] = [blank(sum(parts.values()), inputs)]

    def part_paths(self, path: str) -> list[str]:
        return [f"{path.rpartition('.')[0]}.{part}" if part else path for part in self.parts]

    def part_weights(self) -> Iterator[Tensor | Packed]:
        """Views of the stack."""
        sizes = iter(self.parts.values())
        for weight in self.stack:
            end = 0
            while end < len(weight):
                first, end = end, end + next(sizes)
                yield weight[first:end]

    def place(self, forms: Sequence[Quantized | None], dtype: torch.dtype, device: torch.device) -> None:
        """`forms` has None for a plain part. Neighbours of one form become one matrix, and so one product."""
        runs: list[tuple[Quantized | None, int]] = []
        for form, rows in zip(forms, self.parts.values(), strict=True):
            fused = runs.pop()[1] if runs and _can_fuse(runs[-1][0], form) else 0
            runs.append((form, fused + rows))
        self.stack = [
            Packed.empty(form.layout, rows, form.order, device)
            if form
            else torch.empty(rows, self.inputs, dtype=dtype, device=device)
            for form, rows in runs
        ]


def checkpoint_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor | Packed]]:
    """Each checkpoint tensor's name, and the part of the model that it fills."""
    for path, layer in model.named_modules():
        paths = layer.part_paths(path) if isinstance(layer, Matrix) else [path]
        if isinstance(layer, Matrix):
            yield from zip((f"{part}.weight" for part in paths), layer.part_weights(), strict=True)
        for kind, parameter in layer.named_parameters(recurse=False):
            pieces = parameter.split(list(layer.parts.values())) if isinstance(layer, Matrix) else [parameter]
            yield from zip((f"{part}.{kind}" for part in paths), pieces, strict=True)


def matrices(model: nn.Module) -> list[Tensor | Packed]:
    return [weight for layer in model.modules() if isinstance(layer, Matrix) for weight in layer.stack]


def place(model: nn.Module, quantized: Mapping[str, Quantized], dtype: torch.dtype, device: torch.device) -> None:
    """Give every weight uninitialised memory on the device: packed if it is among `quantized`, else of `dtype`."""
    for path, layer in model.named_modules():
        if isinstance(layer, Matrix):
            layer.place([quantized.get(f"{part}.weight") for part in layer.part_paths(path)], dtype, device)
        for name, parameter in layer.named_parameters(recurse=False):
            setattr(layer, name, nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=device), False))


def _can_fuse(one: Quantized | None, other: Quantized | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.order is None or other.order is None:
        return one.layout == other.layout and one.order is other.order
    return one.layout == other.layout and torch.equal(one.order, other.order)
