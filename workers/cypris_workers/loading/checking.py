"""Proves from headers that a checkpoint fills every parameter, and that nothing that matters is left over."""

import math

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Shapes, Weights
from cypris_workers.checkpoint.stored import FLOAT_TYPES, Stored, lacking, some, type_name
from cypris_workers.formats.quantized import Quantized

STALE_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
# They serve an 8-bit KV cache.
CACHE_SCALES = (
    *(f".{part}_{kind}" for part in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
    *(f".{part}_proj.output_scale" for part in "qkv"),
)


def check_tensors(shapes: Shapes, weights: Weights) -> None:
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


def _is_harmless(name: str, tensor: Stored | Quantized) -> bool:
    # AutoGPTQ gives every layer a bias, of zeros where the model has none.
    if name.endswith(".bias") and isinstance(tensor, Stored):
        return tensor.dtype in FLOAT_TYPES and not tensor.read().any()
    return name.endswith(STALE_BUFFERS + CACHE_SCALES)
