"""What the config.json of an EAGLE-3 head means, in the spellings of EAGLE, SpecForge, ModelOpt and speculators."""

from typing import Any, ClassVar

import msgspec

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.llama import Llama
from cypris_workers.models.native import Names

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


class HeadConfig(Llama, kw_only=True):
    """Its layer is Llama's, whatever the target's family."""

    ARCHITECTURES: ClassVar[Names] = ("LlamaForCausalLMEagle3",)
    TURNS_PART_OF_A_HEAD: ClassVar[bool] = True

    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = False  # The residual stream starts as the feature's norm.
    norm_before_fc: bool = False  # One norm over all taps.
    fc_norm: bool = False  # One for each tap.
    norm_output: bool = False  # The next step takes the final norm of the stream.
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    kv_lora_rank: int | None = None

    @classmethod
    def read(cls, raw: dict[str, Any]) -> "HeadConfig":
        try:
            config = msgspec.convert(cls.keys_in(raw), cls, strict=False)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json is not that of an EAGLE-3 head: {error}") from None
        if config.num_hidden_layers != 1:
            raise StartupError(f"the EAGLE-3 head has {config.num_hidden_layers} layers, and only one is supported")
        if config.kv_lora_rank:
            raise StartupError("the EAGLE-3 head has latent attention, which is not supported")
        return config

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Top-level taps name the layers whose inputs are read. Those of `eagle_config` may name outputs instead.

        No key says which. But trainers keep the first tap after the second layer, so a list from 1 is of outputs.
        """
        section, layer = (
            msgspec.convert(raw.get(key) or {}, dict[str, Any]) for key in ("eagle_config", "transformer_layer_config")
        )
        taps = msgspec.convert(section.get(TAPS_KEY) or [], list[int])
        taps = [tap + 1 for tap in taps] if taps[:1] == [1] else taps
        return raw | layer | section | {TAPS_KEY: raw.get(TAPS_KEY) or taps}

    @property
    def tap_width(self) -> int:
        return self.target_hidden_size or self.hidden_size

    def windows(self) -> list[int | None]:
        return self.windows_by_type(self.layer_types or ["full_attention"], self.sliding_window)

    def taps_in(self, target: DecoderConfig) -> tuple[int, ...]:
        """The layers whose inputs it reads, once it is known to fit the target."""
        layers = len(target.windows)
        taps = sorted(self.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3))
        for what, own, theirs in [
            ("hidden size", self.tap_width, target.hidden),
            ("vocabulary size", self.vocab_size, target.vocab_size),
        ]:
            if own != theirs:
                raise StartupError(f"the EAGLE-3 head is for a model whose {what} is {own}, but this one's is {theirs}")
        if (self.draft_vocab_size or 0) > self.vocab_size:
            raise StartupError(f"the EAGLE-3 head's draft_vocab_size exceeds its vocab_size of {self.vocab_size}")
        if taps[0] < 0 or taps[-1] > layers:
            raise StartupError(f"the EAGLE-3 head reads the layers {taps}, but the model has {layers}")
        if taps[-1] == layers:
            raise StartupError("the EAGLE-3 head reads the output of the model's last layer, which is not supported")
        return tuple(taps)
