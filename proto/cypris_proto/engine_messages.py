"""Messages between frontends and the engine core."""

from typing import Literal

from msgspec import Struct

from cypris_proto.description import TextInterface
from cypris_proto.sampling import Sampling, TokenScore

PROTOCOL_VERSION = 1

FinishReason = Literal["stop", "length", "error"]


class TokenRequest(Struct, omit_defaults=True):
    """One sequence to continue. Tokens past `prompt_len` are output that an earlier attempt produced."""

    id: int  # Unique within its frontend's connection.
    tokens: list[int]
    prompt_len: int
    max_tokens: int
    sampling: Sampling
    stop_tokens: list[int] = []
    cache_salt: str = ""  # Only requests with equal salts share pages.
    whole_spans: list[tuple[int, int]] = []  # Sorted [start, end) ranges that no chunk or cache hit splits.


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to one request."""

    id: int
    tokens: list[int]
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    finish: FinishReason | None = None
    scores: list[TokenScore] | None = None
    prompt_scores: list[TokenScore] | None = None  # The next ones, in order, from the second prompt token on.
    error: str | None = None


class Hello(Struct, tag=True):
    """Opens a connection. This and `Goodbye` keep their shape in every protocol version."""

    version: int


class Submit(Struct, tag=True):
    """One to a message, so that the core can plan steps between the many choices of one call."""

    request: TokenRequest


class Abort(Struct, tag=True):
    ids: list[int]
    reason: Literal["abort", "stop"]  # "stop" is a success: the frontend found a stop string.


class MetricsQuery(Struct, tag=True):
    pass


class Welcome(Struct, tag=True):
    model_names: list[str]
    model_source: str
    text: TextInterface
    max_model_len: int
    max_logprobs: int
    seed: int  # This frontend draws from it for requests that bring no seed.


class Outputs(Struct, tag=True):
    """One step's tokens for all of one frontend's requests."""

    outputs: list[Output]


class MetricsReply(Struct, tag=True):
    """Replies come in the order of their queries."""

    exposition: bytes


class Goodbye(Struct, tag=True):
    """The engine has dropped this frontend and its requests."""

    reason: str


ToEngine = Hello | Submit | Abort | MetricsQuery
ToFrontend = Welcome | Outputs | MetricsReply | Goodbye
