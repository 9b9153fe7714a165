"""What a client asks for, in no dialect's words, and the limits on its size."""

from dataclasses import dataclass, field
from typing import Literal

from cypris.calls.tools import Layout
from cypris.errors import BadRequestError
from cypris.text.phrases import BannedPhrases
from cypris.text.prompt import Prompt
from cypris_proto.sampling import Ban, Sampling

MOST_CHOICES = 2048
MOST_PROMPT_TOKENS = 2**23  # Over all choices.
MOST_PROMPT_SCORES = 2**22
# Each choice brings the engine its own copy of the settings, and each beam its whole text at every step.
MOST_LISTED_TOKENS = 2**23
MOST_BAN_TOKENS = 2**18
MOST_BEAM_TOKENS = 2**17


@dataclass(frozen=True)
class Beams:
    length_penalty: float
    early_stopping: bool | Literal["never"]


@dataclass(frozen=True)
class GenerationRequest:
    prompts: list[Prompt]
    prompt_field: str  # What errors call the prompts.
    sampling: Sampling  # Its seed is derived, for each choice, from `seed`.
    n: int = 1
    best_of: int | None = None  # The sequences to sample for each prompt, or the width of its beam search.
    beams: Beams | None = None
    seed: int | None = None
    max_tokens: int | None = None  # Capped by the room that is left in the context.
    min_tokens: int = 0  # Stop strings wait for it. Stop tokens are among the sampling's bans.
    stop: list[str] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    include_stop: bool = False
    skip_special_tokens: bool = True
    phrases: BannedPhrases | None = None  # The sampling's bans hold only their usual spellings.
    cache_salt: str = ""
    layout: Layout | None = None  # Of a chat's reply, if there is something to parse.

    @property
    def width(self) -> int:
        return self.best_of or self.n

    @property
    def width_field(self) -> str:
        """What errors call it."""
        return "n" if self.width == self.n else "best_of"

    @property
    def sequences(self) -> int:
        return self.width * len(self.prompts)

    @property
    def prompt_lengths(self) -> list[int]:
        return [len(prompt.tokens) for prompt in self.prompts]

    def beam_room(self) -> int:
        """The tokens of output that each beam may have."""
        return (MOST_BEAM_TOKENS - self.width * sum(self.prompt_lengths)) // max(self.sequences, 1)


def check_choice_count(prompts: int, n: int, prompt_field: str, count_field: str = "n") -> None:
    if prompts * n > MOST_CHOICES:
        problem = f"prompts times {count_field} is limited to {MOST_CHOICES}"
        raise BadRequestError(count_field if n > 1 else prompt_field, problem)


def check_size(request: GenerationRequest, max_model_len: int) -> None:
    check_choice_count(len(request.prompts), request.width, request.prompt_field, request.width_field)
    _check_prompts(request, max_model_len)
    _check_lists(request)
    if request.beams and request.max_tokens != 0:
        _check_beams(request, max_model_len)


def ban_tokens(bans: list[Ban]) -> int:
    return sum(len(ban.tokens) + len(ban.after) for ban in bans)


def _check_prompts(request: GenerationRequest, max_model_len: int) -> None:
    lengths, sampling = request.prompt_lengths, request.sampling
    if not lengths or not all(lengths):
        raise BadRequestError(request.prompt_field, "it has no tokens")
    longest = max(lengths)
    if longest + (request.max_tokens != 0) > max_model_len:
        problem = f"its {longest} tokens leave no room for output: the maximum context length is {max_model_len} tokens"
        raise BadRequestError(request.prompt_field, problem, "context_length_exceeded")
    tokens, top = request.width * sum(lengths), sampling.prompt_logprobs
    if tokens > MOST_PROMPT_TOKENS:
        problem = f"prompt tokens times {request.width_field} is limited to {MOST_PROMPT_TOKENS}"
        raise BadRequestError(request.prompt_field, problem)
    if top is not None and tokens * (top + 1) > MOST_PROMPT_SCORES:
        problem = f"prompt tokens times {request.width_field} times (logprobs + 1) is limited to {MOST_PROMPT_SCORES}"
        raise BadRequestError("logprobs" if top == sampling.logprobs else "prompt_logprobs", problem)


def _check_lists(request: GenerationRequest) -> None:
    sampling, times = request.sampling, f"times prompts times {request.width_field}"
    lists = [sampling.allowed_tokens, sampling.banned_tokens, sampling.dry and sampling.dry.breakers]
    listed = sum(len(ids) for ids in (*lists, sampling.logit_bias, request.stop_tokens) if ids)
    if listed * request.sequences > MOST_LISTED_TOKENS:
        problem = f"the tokens that are allowed, banned, biased, stops or DRY's breakers, {times}, are limited to"
        raise BadRequestError(request.width_field, f"{problem} {MOST_LISTED_TOKENS}")
    if ban_tokens(sampling.bans) * request.sequences > MOST_BAN_TOKENS:
        problem = f"the tokens that token_ban_ranges and min_tokens hold off, {times}, are limited to {MOST_BAN_TOKENS}"
        raise BadRequestError(request.width_field, problem)


def _check_beams(request: GenerationRequest, max_model_len: int) -> None:
    room, longest = request.beam_room(), max_model_len - min(request.prompt_lengths)
    if room < min(request.max_tokens or longest, longest):
        problem = f"a beam search holds at most {MOST_BEAM_TOKENS} tokens of prompt and output over all its beams"
        if room < 1:
            raise BadRequestError(request.prompt_field, f"{problem}; use fewer beams or less text")
        raise BadRequestError("max_tokens", f"{problem}, which leaves {room} for each one's output")
