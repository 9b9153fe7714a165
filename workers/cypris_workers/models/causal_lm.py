"""The frame that native families put their layers in.

Attribute names are those of a Llama checkpoint's tensors. A family's `source` translates them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cypris_workers.layers.batch import Batch
from cypris_workers.layers.linear import Embedding
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.parameters import blank
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model


class Layer(nn.Module, ABC):
    """Each half returns an update, which the next norm adds to the residual stream."""

    @abstractmethod
    def attend(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """The half in which tokens affect one another."""

    @abstractmethod
    def feed_forward(self, stream: Tensor, update: Tensor | None) -> Tensor | None: ...

    @abstractmethod
    def blocks(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Of each half, in their order."""


class PreNormLayer(Layer):
    def __init__(self, self_attn: nn.Module, mlp: nn.Module, norm: Callable[[], Norm]) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = norm(), self_attn
        self.post_attention_layernorm, self.mlp = norm(), mlp

    def attend(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        out: Tensor = self.self_attn.forward(self.input_layernorm.forward(stream, update), batch)
        return out

    def feed_forward(self, stream: Tensor, update: Tensor | None) -> Tensor:
        out: Tensor = self.mlp.forward(self.post_attention_layernorm.forward(stream, update))
        return out

    def blocks(self) -> tuple[list[nn.Module], list[nn.Module]]:
        return [self.self_attn], [self.mlp]


@dataclass(frozen=True)
class Ends:
    """What a family does to its embeddings and its logits."""

    embedding_scale: float = 1
    learned_positions: int = 0
    logit_scale: float = 1
    logit_cap: float | None = None


class Decoder(nn.Module):
    embed_tokens: Embedding
    embed_positions: nn.ParameterDict
    norm: Norm


class CausalLM(Model):
    """Past the last attention no token affects another, so the rest runs only for tokens whose logits are read."""

    def __init__(
        self, config: DecoderConfig, layers: Mapping[int, Layer], norm: Callable[[], Norm], ends: Ends
    ) -> None:
        super().__init__()
        self._opens, self._closes = 0 in layers, len(config.windows) - 1 in layers
        self._layers, self._ends = list(layers.values()), ends
        self.model = Decoder()
        if self._opens or (self._closes and config.generates and config.tied_head):
            self.model.embed_tokens = Embedding(config.vocab_size, config.hidden)
        if self._opens and ends.learned_positions:
            self.model.embed_positions = nn.ParameterDict({"weight": blank(ends.learned_positions, config.hidden)})
        self.model.layers = nn.ModuleDict({str(index): layer for index, layer in layers.items()})
        if self._closes:
            self.model.norm = norm()
            has_head = config.generates and not config.tied_head
            self.lm_head = Embedding(config.vocab_size, config.hidden) if has_head else None

    def trunk(self) -> list[nn.Module]:
        halves = [half for layer in self._layers for half in layer.blocks()]
        return [block for half in (halves[:-1] if self._closes else halves) for block in half]

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        stream, update = self._embed(batch, hidden.dtype) if self._opens else (hidden, None)
        for index, layer in enumerate(self._layers):
            for tap in (tap for tapped, tap in batch.taps if tapped == index):
                if update is None:
                    tap.copy_(stream)
                else:
                    torch.add(stream, update, out=tap)
            update = layer.attend(stream, update, batch)
            if layer is not self._layers[-1] or not self._closes:
                update = layer.feed_forward(stream, update)
        assert update is not None
        torch.add(stream, update, out=hidden)

    def states(self, stream: Tensor) -> Tensor:
        return self.model.norm.forward(stream, self._layers[-1].feed_forward(stream, None))

    def logits(self, stream: Tensor) -> Tensor:
        logits = (self.lm_head or self.model.embed_tokens).unembed(self.states(stream))
        if cap := self._ends.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits if self._ends.logit_scale == 1 else logits.mul_(self._ends.logit_scale)

    def _embed(self, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        stream = self.model.embed_tokens.forward(batch.token_ids, dtype)
        if self._ends.embedding_scale != 1:
            stream *= self._ends.embedding_scale
        if self.switch.soften:
            stream = self.switch.soften(stream)
        if batch.put_images:
            stream = batch.put_images(stream)
        positions = self._ends.learned_positions
        return stream, self.model.embed_positions["weight"][batch.tokens.positions] if positions else None
