"""Chooses the number type that a model runs in."""

import torch

from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.stored import NAMED_TYPES, Stored, type_name
from cypris_workers.loading.banks import Matched, form_of
from cypris_workers.loading.matching import Whole


def choose_dtype(options: ModelConfig, whole: Whole, weights: Matched, device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        return NAMED_TYPES[options.dtype]
    saved = _saved_type(whole, weights)
    if saved == "float16" and whole.config.overflows_float16:
        return torch.bfloat16
    dtype = NAMED_TYPES.get(saved or "", torch.float32)
    return whole.config.narrowed_dtype if dtype == torch.float32 and device.type == "cuda" else dtype


def _saved_type(whole: Whole, weights: Matched) -> str | None:
    """Quantizers often keep the config's float32 while they save 16 bits."""
    stated, embedding = whole.config.dtype, weights.get(whole.model.embedding_name)
    is_quantized = any(map(form_of, weights.values()))
    if stated in (None, "float32") and isinstance(embedding, Stored) and is_quantized:
        return type_name(embedding.dtype)
    return stated
