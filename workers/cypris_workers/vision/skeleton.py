"""Builds an encoder without memory for its weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules.module import register_module_parameter_registration_hook

from cypris_workers.layers.parameters import blank
from cypris_workers.vision.encoder import Encoder, Settings


def build_encoder(kind: Any, settings: Settings) -> Encoder:
    with _parameters_on_meta():
        encoder: Encoder = kind(settings)
    for name, parameter in list(encoder.named_parameters()):
        path, _, own = name.rpartition(".")
        is_exact = any(re.search(pattern, name) for pattern in encoder.EXACT)
        setattr(encoder.get_submodule(path), own, blank(*parameter.shape, exact=is_exact))
    for module in encoder.modules():
        if isinstance(module, nn.Conv2d) and _cuts_patches(module):
            module.forward = partial(_project_patches, module)  # type: ignore[method-assign]
    return encoder.eval()


def move_buffers(encoder: Encoder, device: torch.device) -> None:
    for module in encoder.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(emptied):
        yield


def _cuts_patches(layer: nn.Conv2d) -> bool:
    is_plain = layer.padding in ("valid", (0, 0)) and layer.dilation == (1, 1) and layer.groups == 1
    return is_plain and layer.kernel_size == layer.stride != (1, 1)


def _project_patches(layer: nn.Conv2d, pixels: Tensor) -> Tensor:
    """As a matrix product. cuDNN would take memory and time to load, and then make a plan for each shape."""
    height, width = layer.kernel_size
    patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
    return linear(patches, layer.weight.flatten(1), layer.bias).permute(0, 3, 1, 2)
