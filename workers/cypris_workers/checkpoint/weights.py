"""Fills a model from a checkpoint's tensors, after proving from their headers that it can."""

import math
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import torch
from torch import Tensor, nn

from cypris_kernels.packed.layout import Packed
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.banks import Bank, Matched
from cypris_workers.checkpoint.base import Shapes, Weights
from cypris_workers.checkpoint.stored import FLOAT_TYPES, Stored, lacking, some, type_name
from cypris_workers.formats.quantized import Quantized
from cypris_workers.layers.parameters import PackedBank, Target, checkpoint_tensors, matrix_names
from cypris_workers.progress import progress_bar

STALE_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
# They serve an 8-bit KV cache.
CACHE_SCALES = (
    *(f".{part}_{kind}" for part in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
    *(f".{part}_proj.output_scale" for part in "qkv"),
)
READERS = 8
DUMMY_STD = 0.02


def check_tensors(shapes: Shapes, weights: Weights) -> None:
    """Each of `shapes` must have its tensor, and no tensor that matters may be left over."""
    if missing := shapes.keys() - weights.keys():
        raise lacking(missing, {name: tensor.path for name, tensor in weights.items()})
    if extra := [weights[name] for name in weights.keys() - shapes.keys() if not _is_harmless(name, weights[name])]:
        described = some(f"{tensor.key} ({tensor.path.name})" for tensor in extra)
        raise StartupError(f"the checkpoint has tensors that its config does not account for: {described}")
    for name, shape in shapes.items():
        tensor = weights[name]
        if isinstance(tensor, Stored) and tensor.dtype not in FLOAT_TYPES:
            raise StartupError(f"{tensor} is {type_name(tensor.dtype)}, and belongs to no known quantized format")
        if tensor.shape != (shape if isinstance(tensor, Stored) else (math.prod(shape[:-1]), shape[-1])):
            raise StartupError(f"{tensor} has shape {list(tensor.shape)}, but the config implies {list(shape)}")


def load_tensors(model: nn.Module, weights: Matched, device: torch.device, title: str = "Loading weights") -> None:
    def load(source: Stored | Quantized | Bank, target: Target) -> None:
        """The target was placed after the source's form."""
        if isinstance(source, Bank):
            for expert in range(source.count):
                load(source.member(expert), cast(Tensor | PackedBank, target)[expert])
        elif isinstance(source, Quantized):
            source.fill(cast(Packed, target), device)
        else:
            source.fill(cast(Tensor, target))

    _fill(model, title, lambda name, target: load(weights[name], target))


def draw_tensors(model: nn.Module, seed: int, share: int, title: str = "Drawing weights") -> None:
    """Random weights that depend only on the seed, the tensor's name, the kind of device and a matrix's `share`."""
    matrices = matrix_names(model)

    def draw(name: str, target: Target) -> None:
        assert isinstance(target, Tensor)
        own_seed = zlib.crc32(f"{seed} {name}".encode()) + (share if name in matrices else 0)
        generator = torch.Generator(target.device).manual_seed(own_seed)
        target.normal_(1.0 if name.endswith("norm.weight") else 0.0, DUMMY_STD, generator=generator)

    _fill(model, title, draw)


def _is_harmless(name: str, tensor: Stored | Quantized) -> bool:
    # AutoGPTQ gives every layer a bias, of zeros where the model has none.
    if name.endswith(".bias") and isinstance(tensor, Stored):
        return tensor.dtype in FLOAT_TYPES and not tensor.read().any()
    return name.endswith(STALE_BUFFERS + CACHE_SCALES)


def _fill(model: nn.Module, title: str, fill: Callable[[str, Target], None]) -> None:
    targets = dict(checkpoint_tensors(model))
    with ThreadPoolExecutor(READERS) as pool, progress_bar(title, sum(t.nbytes for t in targets.values())) as advance:
        for _, target in zip(pool.map(fill, targets, targets.values()), targets.values(), strict=True):
            advance(target.nbytes)
