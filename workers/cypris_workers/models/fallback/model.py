"""One of transformers' models with our attention, linear layers and experts in it.

Under tensor parallelism each of ours divides its work and sums the ranks' results. So the model's own code, which is
the same on all ranks, sees only whole tensors.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cypris_kernels.attention import paged_attention
from cypris_kernels.experts import Routing
from cypris_kernels.packed import stacked_linear
from cypris_kernels.rope import rope_and_store
from cypris_proto.description import Buffer
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.costs import Costly, Costs
from cypris_workers.layers.linear import Linear
from cypris_workers.layers.splitting import Splittable
from cypris_workers.models.fallback.attention import Call
from cypris_workers.models.fallback.experts import CHOICE_LAUNCHES, ChosenExperts, is_experts
from cypris_workers.models.fallback.halves import Halves
from cypris_workers.models.fallback.probe import Anatomy
from cypris_workers.models.model import Model
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share

PREFIX = "whole."  # Before transformers' name for a tensor.
SPLIT_LAUNCHES = 3  # To take a rank's part, to put its result in place, and to sum.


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


class AdaptedModel(Model, Costly):
    """Embeddings stay transformers' own, since many scale their rows or shift their indices."""

    has_own_tables = False

    def __init__(self, whole: Any, anatomy: Anatomy, *, tied_head: bool) -> None:
        super().__init__()
        self.whole, self._anatomy, self.is_capturable = whole, anatomy, anatomy.is_capturable
        self.embedding_name, self.head_name = (f"{PREFIX}{path}.weight" for path in (anatomy.embedding, anatomy.head))
        embedding = whole.get_submodule(anatomy.embedding)
        for path in anatomy.products:
            theirs = whole.get_submodule(path)
            if path == anatomy.head and tied_head:
                whole.set_submodule(path, TiedHead(theirs, lambda: embedding.weight))
            elif is_experts(theirs):
                whole.set_submodule(path, ChosenExperts(theirs))
            else:
                whole.set_submodule(path, Projection(theirs, has_token_lines=path not in anatomy.folding))
        self._halves, self._attention = Halves(whole, anatomy.joint), PagedAttention()
        self._put_images: Callable[[Tensor], Tensor] | None = None  # Of the running pass.

    def costs(self, dtype: torch.dtype) -> Costs:
        """The step's bytes are those of float32, which leaves room for the gaps between its tensors."""
        anatomy, routing = self._anatomy, Routing(self._anatomy.chosen_experts)
        experts = [each.needs(routing, dtype) for each in self.modules() if type(each) is ChosenExperts]
        scratch = anatomy.step_bytes + max((each.scratch.per_step_token for each in experts), default=0)
        exchanges = SPLIT_LAUNCHES * (len(anatomy.products) + len(anatomy.windows)) if self._attention.peers else 0
        launches = anatomy.launches + exchanges + sum(each.launches + CHOICE_LAUNCHES for each in experts)
        return Costs(Buffer(per_step_token=scratch), launches)

    def trunk(self) -> list[nn.Module]:
        return [self.whole.get_submodule(path) for path in self._anatomy.trunk]

    def prepare(self, length: int, device: torch.device, dtype: torch.dtype) -> None:
        self._halves.prepare(length, device, dtype)
        self.whole.get_submodule(self._anatomy.embedding).register_forward_hook(self._replace_rows)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        attend = partial(self._attention.forward, batch, hidden.dtype, count())
        self._put_images = batch.put_images
        hidden.copy_(self._halves.hidden(batch.token_ids, batch.tokens.positions, attend))
        self._put_images = None

    def logits(self, stream: Tensor) -> Tensor:
        return self._halves.logits(stream)

    def _replace_rows(self, embedding: nn.Module, token_ids: object, rows: Tensor) -> Tensor:
        for put in filter(None, (self.switch.soften, self._put_images)):
            rows = put(rows.flatten(0, -2)).view_as(rows)
        return rows
