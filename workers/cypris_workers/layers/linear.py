"""Linear layers and the embedding table. Their weights may be plain or packed."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from cypris_kernels.lora import adapt_embeddings, add_low_rank, replace_logits
from cypris_kernels.lora.slots import HEAD, Site
from cypris_kernels.packed import look_up, stacked_linear
from cypris_workers.formats.cutting import Kept
from cypris_workers.layers.parameters import Matrix
from cypris_workers.layers.splitting import Splittable
from cypris_workers.layers.switch import OFF
from cypris_workers.parallel.peers import Peers
from cypris_workers.parallel.shares import Share


class MergedLinear(Matrix):
    """Several projections of one input, as one matrix product."""

    has_token_lines = True  # Its input has one line for each token, which adapters rely on.
    switch = OFF
    site: Site  # Unless the switch is OFF.

    def __init__(self, inputs: int, parts: Mapping[str, int], *, bias: bool = False, gated: bool = False) -> None:
        """With `gated`, the first half of the outputs goes through SiLU and multiplies the second."""
        super().__init__(inputs, parts, bias=bias)
        self._gated = gated

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.bias)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        with self.residence:
            if loras := self.switch.loras:
                return add_low_rank(
                    partial(stacked_linear, x, self.stack, bias, False), x, self.site, loras, self._gated
                )
            return stacked_linear(x, self.stack, bias, self._gated)


class Linear(MergedLinear):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, {"": outputs}, bias=bias)
        self._peers: Peers | None = None

    def keep_inputs(self, kept: Kept, peers: Peers) -> None:
        super().keep_inputs(kept, peers)
        self._peers = peers

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        return self._peers.all_reduce(out) if self._peers else out


class Embedding(Matrix, Splittable):
    """A row for each token. It is also the head, whether or not that is tied."""

    switch = OFF

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__(width, {"": vocab_size})
        self._vocab_size = vocab_size
        self._peers: Peers | None = None

    def split(self, share: Share, peers: Peers) -> None:
        self._peers, self._vocabularies, self._own = peers, share.vocabularies, share.vocabularies[peers.index]
        self.keep_rows(self._own)

    def forward(self, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
        if not (loras := self.switch.loras):
            return self._look_up(token_ids, dtype)
        rows = self._look_up(token_ids.clamp(max=self._vocab_size - 1), dtype)
        adapt_embeddings(rows, token_ids, self._vocab_size + self.switch.extra_tokens, loras)
        return rows

    def unembed(self, hidden: Tensor) -> Tensor:
        """The logits of the whole vocabulary; with adapters, also of the tokens that they may add."""
        if not (loras := self.switch.loras):
            return self._logits(hidden)

        def with_their_rows() -> Tensor:
            logits = pad(self._logits(hidden), (0, self.switch.extra_tokens))
            replace_logits(logits, hidden, loras)
            return logits

        site = Site(HEAD, self.inputs, (self._vocab_size + self.switch.extra_tokens,))
        return add_low_rank(with_their_rows, hidden, site, loras, False)

    def _look_up(self, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._peers:
            return look_up(self.stack[0], token_ids, dtype)
        nearest = token_ids.clamp(self._own[0], self._own[-1])
        rows = look_up(self.stack[0], nearest - self._own[0], dtype)
        return self._peers.all_reduce(rows.masked_fill_((nearest != token_ids)[:, None], 0))

    def _logits(self, hidden: Tensor) -> Tensor:
        own = stacked_linear(hidden, self.stack, None, False)
        if not self._peers:
            return own
        blocks = own.new_empty(self._peers.width, len(own), max(map(len, self._vocabularies)))
        blocks[self._peers.index, :, : len(self._own)] = own
        self._peers.all_gather(blocks)
        return torch.cat([block[:, : len(part)] for block, part in zip(blocks, self._vocabularies, strict=True)], dim=1)
