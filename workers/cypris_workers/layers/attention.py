"""Self-attention over the paged cache."""

from dataclasses import replace

from torch import Tensor, nn

from cypris_kernels.attention import paged_attention
from cypris_kernels.rope import HeadNorm, rope_and_store
from cypris_workers.formats.cutting import Cut
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.linear import Linear, MergedLinear
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.parameters import blank
from cypris_workers.layers.splitting import Splittable, lanes_of
from cypris_workers.models.config import DecoderConfig
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share


class Attention(nn.Module, Splittable):
    def __init__(
        self,
        config: DecoderConfig,
        layer: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        norms: tuple[Norm, Norm] | None = None,  # Of each query head and each key head.
        interleaved: bool = False,  # RoPE pairs neighbouring lanes.
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
    ) -> None:
        super().__init__()
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = MergedLinear(config.hidden, parts, bias=qkv_bias)
        self.o_proj = Linear(queries, config.hidden, bias=output_bias)
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        self.sinks = blank(config.heads) if sinks else None
        self._layer, self._head_size, self._interleaved = layer, config.head_size, interleaved
        self._scale, self._soft_cap = scale or config.head_size**-0.5, soft_cap
        self._is_encoder = config.is_encoder

    def split(self, share: Share, peers: Peers) -> None:
        queries, keys = lanes_of(share.heads, self._head_size), lanes_of(share.kv_heads, self._head_size)
        self.qkv_proj.keep_rows(queries, keys, keys)
        self.o_proj.keep_inputs(queries, peers)

    def parameter_cuts(self, share: Share) -> dict[str, Cut]:
        cuts = {} if self.sinks is None else {"sinks": Cut(share.heads)}
        if self.q_norm and self.q_norm.weight.dim() > 1:
            for kind, _ in self.q_norm.named_parameters():
                cuts |= {f"q_norm.{kind}": Cut(share.heads), f"k_norm.{kind}": Cut(share.kv_heads)}
        return cuts

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        cache, angles, tokens = batch.caches[self._layer], batch.angles.get(self._layer), batch.tokens
        q, k = self.q_norm, self.k_norm
        norm = HeadNorm(q.weight, k.weight, q.eps, q.style, q.bias, k.bias) if q and k else None
        queries = rope_and_store(self.qkv_proj.forward(x), angles, norm, tokens, cache, self._interleaved)
        if self._is_encoder and cache.window:
            tokens = replace(tokens, reaches=tokens.last_seen.minimum(tokens.positions + (cache.window - 1)))
        out = paged_attention(
            queries, self._scale, tokens, cache, batch.work, soft_cap=self._soft_cap, sinks=self.sinks
        )
        return self.o_proj.forward(out.flatten(1))
