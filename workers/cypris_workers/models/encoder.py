"""The frame of BERT and its kin, whose norms replace the residual stream.

Each norm counts as part of the block that follows it, as in a decoder. So the first is that of the embeddings.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from cypris_workers.layers.batch import Batch
from cypris_workers.layers.norm import Norm
from cypris_workers.layers.parameters import blank
from cypris_workers.models.causal_lm import CausalLM, Ends, Layer, PreNormLayer
from cypris_workers.models.config import DecoderConfig


class PostNormLayer(PreNormLayer):
    def attend(self, stream: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        out: Tensor = self.self_attn.forward(self.input_layernorm.forward(stream, update, out=stream), batch)
        return out

    def feed_forward(self, stream: Tensor, update: Tensor | None) -> Tensor:
        out: Tensor = self.mlp.forward(self.post_attention_layernorm.forward(stream, update, out=stream))
        return out


class Encoder(CausalLM):
    def __init__(
        self,
        config: DecoderConfig,
        layers: Mapping[int, Layer],
        norm: Callable[[], Norm],
        ends: Ends,
        segments: int,
        pad_token: int | None,
    ) -> None:
        """With a `pad_token`, positions count from the number after it, and skip that token."""
        super().__init__(config, layers, norm, ends)
        self._pad_token, self.embed_segments = pad_token, None
        if self._opens and segments:
            self.embed_segments = nn.ParameterDict({"weight": blank(segments, config.hidden)})

    def _embed(self, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        stream = self.model.embed_tokens.forward(batch.token_ids, dtype)
        if self.embed_segments:
            table = self.embed_segments["weight"]
            stream += table[0] if batch.segments is None else table.index_select(0, batch.segments)
        return stream, self.model.embed_positions["weight"].index_select(0, self._positions(batch))

    def _positions(self, batch: Batch) -> Tensor:
        if self._pad_token is None:
            return batch.tokens.positions
        counted = (batch.token_ids != self._pad_token).int()
        so_far = counted.cumsum(0)
        starts = torch.arange(len(counted), device=counted.device) - batch.tokens.positions  # Prompts are whole.
        return (so_far - (so_far - counted)[starts]) * counted + self._pad_token
