"""Llama, and the families that differ from it only in their config: Mistral, Qwen2 and Qwen3.

Attribute names are those of the checkpoint's tensors.
"""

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

    def forward(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Each block's output is added to the residual stream by the norm that follows it."""
        update = self.self_attn.forward(self.input_layernorm.forward(stream, update), batch)
        return self.mlp.forward(self.post_attention_layernorm.forward(stream, update))


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(len(config.windows)))
        self.norm = RMSNorm(config.hidden, config.norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        stream, update = self.embed_tokens.forward(batch.token_ids), None
        for layer in self.layers:
            update = layer.forward(stream, update, batch)
        return self.norm.forward(stream, update)


class CausalLM(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.model = Decoder(config)
        self.lm_head = None if config.tied_head else Linear(config.hidden, config.vocab_size)

    def forward(self, batch: Batch) -> Tensor:
        """The final hidden state of every token: [tokens, hidden]."""
        return self.model.forward(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head.forward(hidden) if self.lm_head else self.model.embed_tokens.unembed(hidden)
