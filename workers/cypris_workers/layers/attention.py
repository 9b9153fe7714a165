"""Self-attention over the paged cache, and the batch that carries a step to it."""

from dataclasses import dataclass

from torch import Tensor, nn

from cypris_kernels.attention import paged_attention
from cypris_kernels.attention.work import Work
from cypris_kernels.paged import PagedKV, Tokens
from cypris_kernels.rope import HeadNorm, rope_and_store
from cypris_workers.layers.linear import Linear, MergedLinear
from cypris_workers.layers.norm import RMSNorm
from cypris_workers.models.config import DecoderConfig


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens] int32
    tokens: Tokens
    work: Work
    caches: list[PagedKV]  # By layer.
    angles: Tensor  # The rotary table.


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, layer: int) -> None:
        super().__init__()
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = MergedLinear(config.hidden, parts, bias=config.qkv_bias)
        self.o_proj = Linear(queries, config.hidden, bias=config.output_bias)
        self.q_norm = RMSNorm(config.head_size, config.norm_eps) if config.head_norm else None
        self.k_norm = RMSNorm(config.head_size, config.norm_eps) if config.head_norm else None
        self._layer = layer
        self._scale = config.head_size**-0.5

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        cache = batch.caches[self._layer]
        q_norm, k_norm = self.q_norm, self.k_norm
        norm = HeadNorm(q_norm.weight, k_norm.weight, q_norm.eps) if q_norm and k_norm else None
        queries = rope_and_store(self.qkv_proj.forward(x), batch.angles, norm, batch.tokens, cache)
        return self.o_proj.forward(paged_attention(queries, self._scale, batch.tokens, cache, batch.work).flatten(1))
