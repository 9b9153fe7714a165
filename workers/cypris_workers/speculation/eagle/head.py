"""The wiring of an EAGLE-3 head. Attribute names are those of the first published heads' tensors."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from cypris_workers.layers.attention import Attention
from cypris_workers.layers.batch import Batch
from cypris_workers.layers.linear import Embedding, Linear, MergedLinear
from cypris_workers.models.causal_lm import CausalLM
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model
from cypris_workers.speculation.eagle.config import HeadConfig


class HeadLayer(nn.Module):
    """Its attention sees a token's embedding beside the feature, which is also the residual stream."""

    def __init__(self, head: HeadConfig, config: DecoderConfig) -> None:
        super().__init__()
        bias = head.attention_bias
        norms = (head.norm(config.head_size), head.norm(config.head_size)) if config.head_norm else None
        self.input_layernorm, self.hidden_norm = head.norm(), head.norm()
        self.self_attn = Attention(config, 0, output_bias=bias, norms=norms)
        self.self_attn.qkv_proj = MergedLinear(2 * config.hidden, self.self_attn.qkv_proj.parts, bias=bias)
        self.post_attention_layernorm, self.mlp = head.norm(), head.mlp()
        self._norm_before_residual = head.norm_before_residual

    def forward(self, embedded: Tensor, feature: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The residual stream, which may be `feature` itself, and its last update."""
        normed = self.hidden_norm.forward(feature)
        update = self.self_attn.forward(torch.cat([self.input_layernorm.forward(embedded), normed], dim=1), batch)
        stream = normed if self._norm_before_residual else feature
        return stream, self.mlp.forward(self.post_attention_layernorm.forward(stream, update))


class EagleHead(Model):
    """A position's feature and the token after it give the next feature, and the logits of the token after that."""

    def __init__(
        self, head: HeadConfig, config: DecoderConfig, taps: int, parts: Collection[str], target: CausalLM
    ) -> None:
        """`parts` are the attributes that its checkpoint has. It borrows the tables that it lacks from the target."""
        super().__init__()
        has_each_norm, has_joint_norm = head.fc_norm or "fc_norm" in parts, head.norm_before_fc or "input_norm" in parts
        self.input_norm = head.norm(taps * head.tap_width) if has_joint_norm else None
        self.fc_norm = nn.ModuleList(head.norm(head.tap_width) for _ in range(taps if has_each_norm else 0))
        self.fc = Linear(taps * head.tap_width, config.hidden)
        self.midlayer, self.norm = HeadLayer(head, config), head.norm()
        self.draft_vocab_size = head.draft_vocab_size or config.vocab_size
        self.embed_tokens = Embedding(config.vocab_size, config.hidden) if "embed_tokens" in parts else None
        self.lm_head = Embedding(self.draft_vocab_size, config.hidden) if "lm_head" in parts else None
        self.target_ids: Tensor | None = None  # [draft vocabulary] int64, unless that is the target's own.
        # As functions, the target's tables do not become modules of the head.
        self._embed = (self.embed_tokens or target.model.embed_tokens).forward
        self._unembed = (self.lm_head or target.lm_head or target.model.embed_tokens).unembed
        self._vocab_size, self._norm_output = config.vocab_size, head.norm_output

    def trunk(self) -> list[nn.Module]:
        return [self.midlayer.self_attn, self.midlayer.mlp]

    def fuse(self, tapped: Tensor) -> Tensor:
        """The features of the target's positions. `tapped` is contiguous, with their taps side by side."""
        if self.input_norm:
            tapped = self.input_norm.forward(tapped)
        if self.fc_norm:
            taps = tapped.unflatten(1, (len(self.fc_norm), -1)).transpose(0, 1).contiguous()
            tapped = torch.cat([norm.forward(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=1)
        return self.fc.forward(tapped)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        """Replace each feature in `hidden` by the next. The batch has the tokens that follow the features."""
        known = batch.token_ids.clamp(max=self._vocab_size - 1)  # An adapter may add tokens.
        stream, update = self.midlayer.forward(self._embed(known, hidden.dtype), hidden, batch)
        if self._norm_output:
            hidden.copy_(self.norm.forward(stream, update))
        else:
            torch.add(stream, update, out=hidden)

    def logits(self, stream: Tensor) -> Tensor:
        """Over the target's vocabulary, with -inf for the tokens that the head cannot draft."""
        own = self._unembed(stream if self._norm_output else self.norm.forward(stream))
        if self.target_ids is None:
            return own
        return own.new_full((len(own), self._vocab_size), -torch.inf).index_copy_(1, self.target_ids, own)
