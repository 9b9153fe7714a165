"""One of transformers' models with our attention, linear layers and experts in it."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from cypris_kernels.experts import Routing
from cypris_proto.description import Buffer
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.costs import Costly, Costs
from cypris_workers.models.fallback.experts import CHOICE_LAUNCHES, ChosenExperts, is_experts
from cypris_workers.models.fallback.halves import Halves
from cypris_workers.models.fallback.layers import PagedAttention, Projection, TiedHead
from cypris_workers.models.fallback.probe import Anatomy
from cypris_workers.models.model import Model

PREFIX = "whole."  # Before transformers' name for a tensor.
SPLIT_LAUNCHES = 3  # To take a rank's part, to put its result in place, and to sum.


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
