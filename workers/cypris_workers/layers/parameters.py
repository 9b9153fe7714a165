"""How parameters map to checkpoint tensors. By default a parameter is the tensor of the same name."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn


def blank(*shape: int) -> nn.Parameter:
    """A parameter with no memory yet: models are built on the meta device, and placed once they are known to fit."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Merged(nn.Module):
    """A layer whose parameters stack, along their first dimension, those of sibling layers in the checkpoint."""

    parts: dict[str, int]  # Each sibling's name and number of rows.


def checkpoint_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each checkpoint tensor's name, and the part of a parameter that it fills."""
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        if isinstance(layer, Merged):
            parent = path.rpartition(".")[0]
            for part, rows in zip(layer.parts, parameter.split(list(layer.parts.values())), strict=True):
                yield f"{parent}.{part}.{kind}", rows
        else:
            yield name, parameter


def place(model: nn.Module, device: torch.device) -> None:
    """Give every parameter uninitialised memory on the device."""
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            setattr(
                layer, name, nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device=device), False)
            )
