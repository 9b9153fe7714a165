"""How a request picks its tokens, and the scores that come back."""

from msgspec import Struct

MAX_LOGIT_BIASES = 1024
MAX_TEMPERATURE = 1000
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 0.001, 1000
INVALID_TOKEN = -1  # Sampled in place of a token when the logits were not finite.


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Settings in canonical form: frontends map each dialect's "off" values to these defaults."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # 63 bits. With the position and the token, it decides every random draw.
    logprobs: int | None = None  # Alternatives to report beside each sampled token.
    prompt_logprobs: int | None = None  # The same for each prompt token after the first.


class TokenScore(Struct, array_like=True, gc=False):
    """A token's log-probability under the model's raw logits, and the likeliest tokens at its position."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
