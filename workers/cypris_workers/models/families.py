"""Finds a checkpoint's family from its config.json."""

from typing import Any

from msgspec.structs import fields

from cypris_workers.checkpoint.json_files import architecture_in
from cypris_workers.models import (
    chameleon,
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
    qwen_vl,
)
from cypris_workers.models.family import Family
from cypris_workers.models.native import Native, read_keys
from cypris_workers.vision.language import LanguageModel
from cypris_workers.vision.wiring import find_wiring

NATIVE: tuple[type[Native], ...] = (
    llama.Llama,
    llama.Mistral,
    llama.Ministral,
    llama.Qwen2,
    llama.Qwen3,
    cohere.Cohere,
    gemma.Gemma,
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
    chameleon.Chameleon,
    qwen_vl.Qwen2Vl,
)
_BY_ARCHITECTURE = {name.lower(): family for family in NATIVE for name in family.ARCHITECTURES}
_BY_MODEL_TYPE = {name: family for family in NATIVE for name in family.MODEL_TYPES}


def read_family(raw: dict[str, Any]) -> Family:
    """Of a vision-language model, that of its language model."""
    if wiring := find_wiring(raw):
        return LanguageModel(_read_own(_completed(wiring.text_config(raw))), wiring, raw)
    return _read_own(raw)


def _completed(text: dict[str, Any]) -> dict[str, Any]:
    """A text_config leaves out what equals the default of transformers, even sizes."""
    family = _BY_MODEL_TYPE.get(kind := str(text["model_type"]))
    missing = [key.name for key in fields(family) if key.required and key.name not in text] if family else []
    if not missing:
        return text
    from transformers import CONFIG_MAPPING

    defaults = CONFIG_MAPPING[kind]().to_dict() if kind in CONFIG_MAPPING else {}
    return {key: defaults[key] for key in missing if key in defaults} | text


def _read_own(raw: dict[str, Any]) -> Family:
    name, by_type = architecture_in(raw), _BY_MODEL_TYPE.get(str(raw.get("model_type")))
    by_name = _BY_ARCHITECTURE.get(name.lower()) if name else by_type
    if not by_name:
        from cypris_workers.models.fallback import Fallback  # It imports transformers, which takes seconds.

        return Fallback(raw, name)
    return read_keys(by_type or by_name, raw)  # Like transformers, go by model_type where the two disagree.
