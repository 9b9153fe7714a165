"""Finds a checkpoint's family from its config.json."""

from typing import Any

import msgspec

from cypris_proto.errors import StartupError
from cypris_workers.models import (
    cohere,
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    jamba,
    llama,
    mixtral,
    nemotron,
    persimmon,
    phi3,
    qwen_moe,
)
from cypris_workers.models.family import Family, Native

NATIVE: tuple[type[Native], ...] = (
    llama.Llama,
    llama.Mistral,
    llama.Ministral,
    llama.Qwen2,
    llama.Qwen3,
    cohere.Cohere,
    gemma.Gemma2,
    gemma.Gemma3,
    phi3.Phi3,
    nemotron.Nemotron,
    persimmon.Persimmon,
    gpt2.Gpt2,
    mixtral.Mixtral,
    qwen_moe.Qwen2Moe,
    qwen_moe.Qwen3Moe,
    gpt_oss.GptOss,
    deepseek.DeepseekV2,
    deepseek.DeepseekV3,
    jamba.Jamba,
)
_BY_ARCHITECTURE = {name.lower(): family for family in NATIVE for name in family.ARCHITECTURES}
_BY_MODEL_TYPE = {name: family for family in NATIVE for name in family.MODEL_TYPES}


def read_family(raw: dict[str, Any], *, quietly: bool = False) -> Family:
    names, by_type = raw.get("architectures"), _BY_MODEL_TYPE.get(str(raw.get("model_type")))
    name = str(names[0]) if isinstance(names, list) and names else None
    by_name = _BY_ARCHITECTURE.get(name.lower()) if name else by_type
    if not by_name:
        from cypris_workers.models.fallback import Fallback  # It imports transformers, which takes seconds.

        return Fallback(raw, name, quietly=quietly)
    family = by_type or by_name  # Like transformers, go by model_type where the two disagree.
    try:
        return msgspec.convert(family.keys_in(raw), family, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not that of a {family.ARCHITECTURES[0]}: {error}") from None
