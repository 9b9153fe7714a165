"""Llama, and the families that differ from it only in their config: Mistral, Qwen2 and Qwen3.

Attribute names are those of the checkpoint's tensors.
"""

from typing import cast

import torch
from torch import Tensor, nn

from cypris_workers.layers.attention import Attention, Batch
from cypris_workers.layers.linear import Embedding, Linear
from cypris_workers.layers.mlp import GatedMlp
from cypris_workers.layers.norm import RMSNorm
from cypris_workers.models.config import DecoderConfig


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden, config.norm_eps)
        self.self_attn = Attention(config, index)
        self.post_attention_layernorm = RMSNorm(config.hidden, config.norm_eps)
        self.mlp = GatedMlp(config.hidden, config.mlp_width, bias=config.mlp_bias)

    # A block's output is added to the residual stream by the norm that follows it.
    def attend(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        return self.self_attn.forward(self.input_layernorm.forward(stream, update), batch)

    def feed_forward(self, stream: Tensor, update: Tensor | None) -> Tensor:
        return self.mlp.forward(self.post_attention_layernorm.forward(stream, update))


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(len(config.windows)))
        self.norm = RMSNorm(config.hidden, config.norm_eps)


class CausalLM(nn.Module):
    """Past the last attention no token affects another, so the rest runs only for tokens whose logits are read."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.model = Decoder(config)
        self._layers = cast(list[Layer], list(self.model.layers))
        self.lm_head = None if config.tied_head else Linear(config.hidden, config.vocab_size)

    def forward(self, batch: Batch, out: Tensor) -> None:
        """Write the residual stream after the last attention to `out`: [tokens, hidden]."""
        *layers, last = self._layers
        stream, update = self.model.embed_tokens.forward(batch.token_ids), None
        for layer in layers:
            update = layer.feed_forward(stream, layer.attend(stream, update, batch))
        torch.add(stream, last.attend(stream, update, batch), out=out)

    def logits(self, stream: Tensor) -> Tensor:
        """Takes a copy of some of `forward`'s lines, and overwrites it."""
        hidden = self.model.norm.forward(stream, self._layers[-1].feed_forward(stream, None))
        return self.lm_head.forward(hidden) if self.lm_head else self.model.embed_tokens.unembed(hidden)
