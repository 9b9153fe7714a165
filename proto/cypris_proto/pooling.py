"""Prompts that yield a vector in place of tokens: embeddings, and a cross-encoder's scores."""

from typing import Literal

from msgspec import Struct

ScoreActivation = Literal["none", "sigmoid", "softmax"]
Side = Literal["left", "right"]


class PoolingInterface(Struct, frozen=True):
    """What a frontend needs to know of a model that pools."""

    task: Literal["embed", "score"]
    width: int  # Of a vector: an embedding's dimensions, or a classifier's labels.
    is_encoder: bool  # All tokens see one another, so a prompt is one whole span.
    reads_last_token: bool  # And no other token's state.
    longest: int | None = None  # Tokens, if its settings allow fewer than the model has positions for.
    normalized: bool = False  # The worker's vectors have length 1.
    activation: ScoreActivation = "none"  # From the worker's logits to scores.
    prompts: dict[str, str] = {}  # Text before an input, by name, such as query.
    default_prompt: str | None = None  # A name.
    pools_prompt: bool = True  # Whether that text's tokens count in a mean.
    lower_case: bool = False
    truncation_side: Side = "right"  # Which end a long text loses.
    unread_end: int | None = None  # A decoder's classifier reads the last token that is not this one, its padding.


class Pool(Struct, frozen=True):
    """Positions count from the first of the request's own tokens."""

    first: int  # The earliest token whose state is read. The prefix cache may serve those before it.
    second_segment: int | None = None  # Where token type 1 begins, in a pair of texts.

    def moved(self, by: int) -> "Pool":
        return Pool(self.first + by, None if self.second_segment is None else self.second_segment + by)
