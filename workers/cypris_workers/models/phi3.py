"""Phi-3 and Phi-4: Llama, with its projections stored joined."""

from collections.abc import Collection
from typing import Any, ClassVar

from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.checkpoint.sources import Source, joined
from cypris_workers.models.native import Names, Native


class Phi3(Native, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("Phi3ForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("phi3",)
    TURNS_PART_OF_A_HEAD: ClassVar[bool] = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = None

    def windows(self) -> list[int | None]:
        """The long-context models state a window that is wider than their context."""
        window = self.sliding_window
        return [window if window and window < self.max_position_embeddings else None] * self.num_hidden_layers

    def rope_keys(self) -> dict[str, Any]:
        keys = super().rope_keys()
        if "long_factor" not in keys:
            return keys
        # Early configs call it su or yarn.
        return keys | {
            "rope_type": "longrope",
            "original_max_position_embeddings": self.original_max_position_embeddings,
        }

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        return (
            joined(name, shape, "qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys})
            or joined(name, shape, "gate_up_proj", dict.fromkeys(("gate_proj", "up_proj"), self.intermediate_size))
            or Source(name, shape)
        )
