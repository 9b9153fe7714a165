"""DeepSeek's attention, whose cache holds one latent line for all heads.

A head's keys and values are linear in the latent. So the keys' matrix is applied to the queries instead, the values'
matrix to the result, and attention itself runs over the latents.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cypris_kernels.attention import paged_attention
from cypris_kernels.attention.tiles import MOST_LATENT_HEADS
from cypris_kernels.latent import LatentInputs, multiply_heads, store_latents
from cypris_proto.description import Buffer
from cypris_workers.formats.cutting import Cut
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.costs import Costly, Costs
from cypris_workers.layers.linear import Linear
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.parameters import blank
from cypris_workers.layers.splitting import Splittable, lanes_of
from cypris_workers.models.config import DecoderConfig
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share

NORM_EPS = 1e-6  # These norms ignore the config's.
SPLIT_PARTS = 2048  # Of a group of heads, beyond two for each row: as many as fill the largest card.


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    """The latent's width and the rotary lanes are the config's head size and rotary size."""

    query_rank: int | None  # None if the queries come straight from the stream.
    plain: int  # The lanes of a query or a key that come before the rotary ones.
    value: int
    scale: float
    interleaved: bool


class LatentAttention(nn.Module, Splittable, Costly):
    def __init__(self, config: DecoderConfig, layer: int, shape: LatentShape, *, bias: bool = False) -> None:
        """Matrices are listed in the order in which they run, which offloading relies on."""
        super().__init__()
        self._layer, self._shape, self._heads, self._latent = layer, shape, config.heads, config.head_size
        self._query, self._line = shape.plain + config.rotary_size, config.head_size + config.rotary_size
        if rank := shape.query_rank:
            self.q_a_proj, self.q_a_layernorm = Linear(config.hidden, rank, bias=bias), Norm((rank,), NORM_EPS)
            self.q_b_proj = Linear(rank, config.heads * self._query)
        else:
            self.q_proj = Linear(config.hidden, config.heads * self._query)
        self.kv_a_proj_with_mqa = Linear(config.hidden, self._line, bias=bias)
        self.kv_a_layernorm = Norm((self._latent,), NORM_EPS)
        # No `Matrix`, so that it is never packed: its keys' half is multiplied from the other side.
        self.kv_b_proj = nn.ParameterDict({"weight": blank(config.heads * (shape.plain + shape.value), self._latent)})
        self.o_proj = Linear(config.heads * shape.value, config.hidden, bias=bias)

    def split(self, share: Share, peers: Peers) -> None:
        """Every rank computes and caches the whole latent."""
        self._heads = len(share.heads)
        (self.q_b_proj if self._shape.query_rank else self.q_proj).keep_rows(lanes_of(share.heads, self._query))
        self.o_proj.keep_inputs(lanes_of(share.heads, self._shape.value), peers)

    def parameter_cuts(self, share: Share) -> dict[str, Cut]:
        return {"kv_b_proj.weight": Cut(lanes_of(share.heads, self._shape.plain + self._shape.value))}

    def costs(self, dtype: torch.dtype) -> Costs:
        part = 4 * (self._latent + 1)
        scratch = Buffer(
            SPLIT_PARTS * min(self._heads, MOST_LATENT_HEADS) * part,
            per_sampling_row=2 * self._heads * part,
            per_step_token=self._heads * (self._query + self._shape.value) * dtype.itemsize,
        )
        return Costs(scratch, launches=3)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shape, cache, norm = self._shape, batch.caches[self._layer], self.kv_a_layernorm
        queries, lines = self._queries(x).view(len(x), self._heads, self._query), self.kv_a_proj_with_mqa.forward(x)
        expansion = self.kv_b_proj["weight"].view(self._heads, -1, self._latent)

        absorbed = x.new_empty(len(x), self._heads, self._line)
        multiply_heads(absorbed[..., : self._latent], queries[..., : shape.plain], expansion[:, : shape.plain])
        inputs = LatentInputs(queries, lines, norm.weight, norm.eps, batch.angles[self._layer], shape.interleaved)
        store_latents(absorbed, inputs, batch.tokens, cache)
        latents = paged_attention(absorbed, shape.scale, batch.tokens, cache, batch.work)

        values = x.new_empty(len(x), self._heads, shape.value)
        multiply_heads(values, latents, expansion[:, shape.plain :].mT)
        return self.o_proj.forward(values.flatten(1))

    def _queries(self, x: Tensor) -> Tensor:
        if self._shape.query_rank:
            return self.q_b_proj.forward(self.q_a_layernorm.forward(self.q_a_proj.forward(x)))
        return self.q_proj.forward(x)
