"""The request bodies. A default of None means that the model's or the route's default applies."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from cypris_proto.sampling import MAX_LOGIT_BIASES, MAX_REPETITION_PENALTY, MAX_TEMPERATURE, MIN_REPETITION_PENALTY

MOST_STOPS = 1024
LONGEST_STOP = 1024

Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=LONGEST_STOP)]


class StreamOptions(Struct):
    include_usage: bool | None = None  # True once the object is sent.
    continuous_usage_stats: bool | None = None


class ModelBody(Struct, kw_only=True):
    model: str | None = None


class PromptBody(ModelBody, kw_only=True):
    add_special_tokens: bool | None = None
    add_bos_token: bool = True

    def adds_bos(self, default: bool) -> bool:
        return self.add_bos_token and (default if self.add_special_tokens is None else self.add_special_tokens)


class GenerationBody(PromptBody, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    best_of: int | None = None
    seed: int = -1
    max_tokens: Count | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=MIN_REPETITION_PENALTY, le=MAX_REPETITION_PENALTY)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[str, float], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=MOST_STOPS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MOST_STOPS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    echo: bool = False


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: Count | None = 16
    logprobs: Count | bool = False


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0


class TokenizeBody(PromptBody, kw_only=True):
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] | None = None


class DetokenizeBody(ModelBody, kw_only=True):
    tokens: list[int]
