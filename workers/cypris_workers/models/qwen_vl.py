"""The language model of Qwen2-VL and Qwen2.5-VL: a Qwen2 whose RoPE has lanes for an image's rows and columns."""

from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.llama import Qwen2
from cypris_workers.models.native import Names

USUAL_SECTIONS = [16, 24, 24]  # The pairs of lanes for time, row and column.


class Qwen2Vl(Qwen2, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("Qwen2VLTextModel", "Qwen2_5_VLTextModel")
    MODEL_TYPES: ClassVar[Names] = ("qwen2_vl_text", "qwen2_5_vl_text")

    num_key_value_heads: Size | None = 8
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 1e6
    max_window_layers: int = 80

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        """Text is at the same position on all axes, so without images it is plain RoPE."""
        config = super().decoder(options)
        return config if options.language_model_only else replace(config, rotary_axes=self._axes(config, options))

    def rope_keys(self) -> dict[str, Any]:
        """Published configs call their unscaled RoPE mrope."""
        keys = super().rope_keys()
        return keys | {name: "default" for name in ("type", "rope_type") if keys.get(name) == "mrope"}

    def _axes(self, config: DecoderConfig, options: ModelConfig) -> tuple[int, ...]:
        stated = (self.rope_keys() | (options.rope_scaling or {})).get("mrope_section") or USUAL_SECTIONS
        try:
            sections = msgspec.convert(stated, tuple[Size, Size, Size])
        except msgspec.ValidationError:
            raise StartupError(f"the mrope_section {stated!r} is not three counts, for time, row and column") from None
        if sum(sections) != (pairs := config.rotary_size // 2):
            raise StartupError(f"the mrope_section {stated!r} does not add up to {pairs}, which is half the head size")
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
