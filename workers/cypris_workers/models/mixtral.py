"""Mixtral: Mistral, with a mixture of experts for each MLP."""

from collections.abc import Collection
from typing import ClassVar

from cypris_kernels.experts import Routing
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.bounds import Epsilon, Size
from cypris_workers.checkpoint.expert_sources import of_experts
from cypris_workers.checkpoint.sources import Source, has_layer
from cypris_workers.layers.experts import Mixture
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.llama import Mistral
from cypris_workers.models.native import Names


class Mixtral(Mistral, kw_only=True):
    ARCHITECTURES: ClassVar[Names] = ("MixtralForCausalLM",)
    MODEL_TYPES: ClassVar[Names] = ("mixtral",)

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 1e6
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def decoder(self, options: ModelConfig) -> DecoderConfig:
        return super().decoder(options).without_dense_mlps()

    def mlp(self) -> Mixture:
        routing = Routing(self.num_experts_per_tok, renormalized=True)
        return Mixture(self.hidden_size, self.intermediate_size, self.num_local_experts, routing, self.activation)

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        """transformers 5 can also save it under Llama's names."""
        if has_layer(stored, "model.layers.0.mlp.gate"):
            return of_experts(name, shape, stored)
        return of_experts(name.replace(".mlp.", ".block_sparse_moe."), shape, stored, ("w1", "w3", "w2"))
