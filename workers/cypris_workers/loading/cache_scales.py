"""The scales that a checkpoint has calibrated for an 8-bit KV cache, which holds x / scale.

They are used as they are, whichever type they were made for. A float's precision does not depend on its scale, and
those for e4m3 or for integers (with a zero point too) leave no value beyond 448, which both float8 types hold.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.stored import FLOAT_TYPES, Stored, type_name
from cypris_workers.models.config import DecoderConfig
from cypris_workers.remarks import remarks

# For the keys and for the values. The first that a layer has counts.
SPELLINGS = (("k_scale", "k_proj.output_scale", "kv_scale"), ("v_scale", "v_proj.output_scale", "kv_scale"))
NAME = re.compile(r"layers\.(\d+)\.(?:.+\.)?((?:k|v|kv)_scale|[kv]_proj\.output_scale)$")
REMEDY = "calibrate the checkpoint again, or use --kv-cache-dtype auto"


def read_cache_scales(weights: Mapping[str, object], config: DecoderConfig) -> Tensor:
    """[layers, 2, kv heads] float32 on the CPU, keys first. It is 1 where the checkpoint has none."""
    found = {
        (int(match[1]), match[2]): tensor
        for name, tensor in weights.items()
        if isinstance(tensor, Stored) and (match := NAME.search(name))
        if not (config.head_norm and match[2] == "k_proj.output_scale")  # It measures the keys before their norm.
    }
    scales, used = torch.ones(len(config.windows), 2, config.kv_heads, dtype=torch.float32, device="cpu"), 0
    for layer in range(len(scales)):
        for part, spellings in enumerate(SPELLINGS):
            if tensor := next((found[layer, each] for each in spellings if (layer, each) in found), None):
                scales[layer, part] = _read(tensor, config.kv_heads)
                used += 1
    if used:
        message = "The FP8 KV cache takes %d of its %d scales from the checkpoint. They range from %.3g to %.3g."
        remarks.info(message, used, 2 * len(scales), scales.min(), scales.max())
    else:
        remarks.info("The checkpoint has no scales for the FP8 KV cache, so they are 1.")
    return scales


def _read(tensor: Stored, kv_heads: int) -> Tensor:
    if tensor.dtype not in FLOAT_TYPES:
        raise StartupError(f"{tensor} is {type_name(tensor.dtype)}, but a KV scale is a float: {REMEDY}")
    if [size for size in tensor.shape if size != 1] not in ([], [kv_heads]):
        raise StartupError(
            f"{tensor} has shape {list(tensor.shape)}, but a KV scale is one number, "
            f"or one for each of the {kv_heads} KV heads: {REMEDY}"
        )
    values = tensor.read().float().flatten()
    # The kernels multiply by its reciprocal.
    if len(wrong := values[~((values > 0) & values.isfinite() & values.reciprocal().isfinite())]):
        raise StartupError(f"{tensor} holds {wrong[0]:g}, but a KV scale is finite and positive: {REMEDY}")
    return values
