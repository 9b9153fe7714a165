"""Our linear layers and attention, as they take the place of transformers' own.

Under tensor parallelism each divides its work and sums the ranks' results. So the model's own code, which is the same
on all ranks, sees only whole tensors.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cypris_kernels.attention import paged_attention
from cypris_kernels.packed import stacked_linear
from cypris_kernels.rope import rope_and_store
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.linear import Linear
from cypris_workers.layers.splitting import Splittable
from cypris_workers.models.fallback.attention import Call
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share


class Projection(Linear, Splittable):
    """It takes any leading axes. Models ask `weight` for its type and its device."""

    def __init__(self, theirs: nn.Linear, *, has_token_lines: bool) -> None:
        super().__init__(theirs.in_features, theirs.out_features, bias=theirs.bias is not None)
        self.weight = torch.empty(0, dtype=torch.float64)  # `settle` gives it the model's.
        self._own, self.has_token_lines = slice(None), has_token_lines

    def split(self, share: Share, peers: Peers) -> None:
        self.keep_inputs(own := share.part_of(self.inputs), peers)
        self._own = slice(own.start, own.stop)

    def forward(self, x: Tensor) -> Tensor:
        lines = x.flatten(0, -2)[:, self._own].to(self.weight.dtype).contiguous()
        return super().forward(lines).view(*x.shape[:-1], -1)


class TiedHead(nn.Module):
    def __init__(self, theirs: nn.Linear, table: Callable[[], Tensor]) -> None:
        super().__init__()
        self._table, self.bias = table, theirs.bias
        self.weight = torch.empty(0, dtype=torch.float64)

    def forward(self, x: Tensor) -> Tensor:
        lines = x.flatten(0, -2).to(self.weight.dtype).contiguous()
        return stacked_linear(lines, [self._table()], self.bias, False).view(*x.shape[:-1], -1)


class PagedAttention(nn.Module, Splittable):
    """It serves all layers. Values that are narrower than the keys are cached with zeros after them."""

    def __init__(self) -> None:
        super().__init__()
        self._heads = self._kv_heads = slice(None)
        self.peers: Peers | None = None

    def split(self, share: Share, peers: Peers) -> None:
        self._heads, self._kv_heads = (slice(own.start, own.stop) for own in (share.heads, share.kv_heads))
        self.peers = peers

    def forward(self, batch: Batch, dtype: torch.dtype, layers: Iterator[int], call: Call) -> Tensor:
        cache, tokens, width = batch.caches[next(layers)], batch.tokens, call.values.shape[2]
        values = pad(call.values, (0, spare)) if (spare := call.keys.shape[2] - width) else call.values
        parts = call.queries[:, self._heads], call.keys[:, self._kv_heads], values[:, self._kv_heads]
        queries = rope_and_store(torch.cat(parts, dim=1).to(dtype).contiguous().flatten(1), None, None, tokens, cache)
        sinks = None if call.sinks is None else call.sinks[self._heads].to(dtype).contiguous()
        out = paged_attention(queries, call.scale, tokens, cache, batch.work, soft_cap=call.soft_cap, sinks=sinks)
        if not self.peers:
            return out[..., :width].contiguous()
        others = self._heads.start, call.queries.shape[1] - self._heads.stop
        return self.peers.all_reduce(pad(out[..., :width], (0, 0, *others)).contiguous())
