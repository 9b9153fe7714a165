"""Fits a model's config to the length that is to be served."""

from dataclasses import replace

import torch

from cypris_proto.config import EngineConfig, ModelConfig
from cypris_workers.layers.rotary import Rotary
from cypris_workers.models.config import DecoderConfig
from cypris_workers.remarks import remarks

LONGEST_ENCODED = 8192  # Unless --max-model-len asks for more: an encoder's prompt must fit into a step.
ENCODER_STEP = {"cuda": 8192, "cpu": 1024}  # Tokens. No stream waits for its steps, and its layers are narrow.


def fit_lengths(
    config: DecoderConfig, options: ModelConfig, engine: EngineConfig, device: torch.device
) -> DecoderConfig:
    if engine.max_model_len and options.rope_scaling is None:
        config = _stretched(config, engine.max_model_len)
    if config.is_encoder:
        length = engine.max_model_len or min(config.rotary.default_length, LONGEST_ENCODED)
        config = replace(config, least_step_tokens=max(length, ENCODER_STEP[device.type]))
    return config


def _stretched(config: DecoderConfig, length: int) -> DecoderConfig:
    """Only plain RoPE, which has no scaling of its own."""
    trained = config.rotary.longest_length
    if length <= trained or type(config.rotary) is not Rotary or not config.rotary_size:
        return config
    remarks.warning(
        "--max-model-len %d is beyond the %d positions that the model was trained for, so YaRN stretches them "
        "by %.3g. That can cost some quality, on short texts too. --rope-scaling chooses another scaling.",
        *(length, trained, length / trained),
    )
    return replace(config, rotary=config.rotary.stretched(length))
