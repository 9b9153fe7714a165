"""An adapter as it was read: in host memory, for the whole model, and under our names for its layers."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    """A layer's result gains scale * (x @ down.T) @ up.T. For the embedding, x is the token's one-hot line."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class TokenRows:
    """Rows that replace a table's own, or extend it. A `LowRank` applies on top of them."""

    ids: Tensor  # [tokens] int64, rising.
    rows: Tensor  # [tokens, hidden]


@dataclass(frozen=True)
class Lora:
    layers: dict[str, LowRank]  # By `Matrix.part_paths`, such as model.layers.0.self_attn.q_proj.
    vocab_size: int  # Its requests read and write only ids below this. `embedding` and `head` have so many tokens.
    embedding: LowRank | None = None
    head: LowRank | None = None
    embedding_rows: TokenRows | None = None  # Each covers all ids beyond the model's own.
    head_rows: TokenRows | None = None


@dataclass(frozen=True)
class SoftPrompt:
    embeddings: Tensor  # [virtual tokens, hidden]. They take the place of the embedding's result, scaled or not.
