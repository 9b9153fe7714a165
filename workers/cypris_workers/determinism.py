"""Refuses --deterministic where its promise could not be kept. docs/determinism.md has the promise."""

import torch

from cypris_kernels import cpu
from cypris_proto.errors import StartupError
from cypris_workers.models.causal_lm import CausalLM
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model


def check_determinism(model: Model, config: DecoderConfig, device: torch.device) -> None:
    """For the served model. A drafter may be of any kind, since its guesses change no token."""
    if obstacle := _in_the_model(model, config) or _in_the_device(device):
        raise StartupError(f"--deterministic cannot hold: {obstacle}")


def _in_the_model(model: Model, config: DecoderConfig) -> str | None:
    if not isinstance(model, CausalLM):
        return f"{config.architecture} has no native family, and transformers' own code rounds by the size of a step"
    if not config.generates:
        return "it covers tokens and their logprobs, and this model only embeds or scores"
    return None


def _in_the_device(device: torch.device) -> str | None:
    if device.type == "cpu" and not cpu.library():
        return "the CPU kernels could not be built, and torch's products round by the size of a step"
    if device.type == "cuda" and torch.version.hip:
        return "the kernels are invariant only on NVIDIA's cards"
    return None
