"""Fills a model from a checkpoint's tensors, after proving from their headers that it can."""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from cypris_kernels.packed.layout import Packed
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Shapes, Weights
from cypris_workers.checkpoint.stored import FLOAT_TYPES, Stored, lacking, some, type_name
from cypris_workers.formats.quantized import Quantized
from cypris_workers.layers.parameters import checkpoint_tensors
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
        where = f"{tensor.key} in {tensor.path.name}"
        if isinstance(tensor, Stored) and tensor.dtype not in FLOAT_TYPES:
            raise StartupError(f"{where} is {type_name(tensor.dtype)}, and belongs to no known quantized format")
        if tensor.shape != shape:
            raise StartupError(f"{where} has shape {list(tensor.shape)}, but the config implies {list(shape)}")


def load_tensors(model: nn.Module, weights: Weights) -> None:
    def load(name: str, target: Tensor | Packed) -> None:
        weights[name].fill(target)  # type: ignore[arg-type]  # The target was placed after this source's form.

    _fill(model, "Loading weights", load)


def draw_tensors(model: nn.Module, seed: int) -> None:
    """Random weights that depend only on the seed, the tensor's name and the kind of device."""

    def draw(name: str, target: Tensor | Packed) -> None:
        assert isinstance(target, Tensor)
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        target.normal_(1.0 if name.endswith("norm.weight") else 0.0, DUMMY_STD, generator=generator)

    _fill(model, "Drawing weights", draw)


def _is_harmless(name: str, tensor: Stored | Quantized) -> bool:
    # AutoGPTQ gives every layer a bias, of zeros where the model has none.
    if name.endswith(".bias") and isinstance(tensor, Stored):
        return tensor.dtype in FLOAT_TYPES and not tensor.read().any()
    return name.endswith(STALE_BUFFERS + CACHE_SCALES)


def _fill(model: nn.Module, title: str, fill: Callable[[str, Tensor | Packed], None]) -> None:
    targets = dict(checkpoint_tensors(model))
    with ThreadPoolExecutor(READERS) as pool, progress_bar(title, sum(t.nbytes for t in targets.values())) as advance:
        for _, target in zip(pool.map(fill, targets, targets.values()), targets.values(), strict=True):
            advance(target.nbytes)
