"""Nemotron and Minitron: layer norms whose gains count from 1, and an MLP without a gate."""

from typing import Any, ClassVar

from cypris_kernels.norm import NormStyle
from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.layers.mlp import Mlp
from cypris_workers.layers.norm import Norm
from cypris_workers.models.llama import Llama
from cypris_workers.models.native import Names


class Nemotron(Llama, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("NemotronForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("nemotron",)
    TURNS_PART_OF_A_HEAD: ClassVar[bool] = True

    hidden_act: str = "relu2"
    max_position_embeddings: Size = 4096
    partial_rotary_factor: float | None = 0.5
    norm_eps: Epsilon = 1e-5

    @classmethod
    def keys_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """The first Minitrons were published with NeMo's keys."""
        older = {"head_dim": "kv_channels", "partial_rotary_factor": "rope_percent"}
        return {key: raw[theirs] for key, theirs in older.items() if theirs in raw} | raw

    def mlp(self) -> Mlp:
        return Mlp(self.hidden_size, self.intermediate_size, self.activation, gated=False, bias=self.mlp_bias)

    def norm(self, *shape: int) -> Norm:
        return Norm(shape or (self.hidden_size,), self.norm_eps, NormStyle(centred=True, plus_one=True), bias=True)
