"""The fields that dialects share, by Aphrodite's names. None means that the model's or the route's default applies."""

from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cypris.errors import BadRequestError
from cypris_proto.sampling import (
    MAX_LOGIT_BIASES,
    MAX_MATCH,
    MAX_REPETITION_PENALTY,
    MAX_TEMPERATURE,
    MIN_REPETITION_PENALTY,
)

MOST_STOPS = 1024
LONGEST_STOP = 1024
MOST_PHRASES = 1024
LONGEST_PHRASE = 256
LONGEST_GRAMMAR = 2**18
LONGEST_SCHEMA_TEXT = 2**21  # It is decoded in one piece, which holds the GIL.
MOST_OPTIONS = 2**16

CONSTRAINT_FIELDS = (
    *("response_format", "structured_outputs", "json_schema", "grammar", "grammar_string"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_constraints_of = attrgetter(*CONSTRAINT_FIELDS)

Count = Annotated[int, Meta(ge=0)]
Match = Annotated[int, Meta(ge=0, le=MAX_MATCH)]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1000)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Temperature = Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)]
Stop = Annotated[str, Meta(max_length=LONGEST_STOP)]
Phrases = Annotated[list[Annotated[str, Meta(max_length=LONGEST_PHRASE)]], Meta(max_length=MOST_PHRASES)]
Order = Annotated[list[int | str], Meta(max_length=64)]
Schema = dict[str, Any] | Annotated[str, Meta(max_length=LONGEST_SCHEMA_TEXT)]
Source = Annotated[str, Meta(max_length=LONGEST_GRAMMAR)]
Options = Annotated[list[str], Meta(max_length=MOST_OPTIONS)]
Whitespace = Annotated[str, Meta(max_length=256)]
OneOrSeveralTexts = str | list[int | str | list[int]]  # Each is a string, or a list of token ids.


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: Source | None = None
    choice: Options | None = None
    grammar: Source | None = None
    structural_tag: Any = None
    whitespace_pattern: Whitespace | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class ModelBody(Struct, kw_only=True):
    model: str | None = None

    def is_slow(self) -> bool:
        """Whether answering takes time that the body's size does not bound."""
        return False


class PromptBody(ModelBody, kw_only=True):
    add_special_tokens: bool | None = None
    add_bos_token: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    def adds_bos(self, default: bool) -> bool:
        return self.add_bos_token and (default if self.add_special_tokens is None else self.add_special_tokens)


class SamplingBody(PromptBody, kw_only=True):
    n: Annotated[int, Meta(ge=1)] = 1
    best_of: Annotated[int, Meta(ge=1)] | None = None
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    seed: int = -1
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None

    max_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Stop | Annotated[list[Stop], Meta(max_length=MOST_STOPS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MOST_STOPS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # Fast tokenizers add none either way, as in vLLM and Aphrodite.

    logit_bias: Annotated[dict[str, float], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    allowed_token_ids: list[int] = []
    custom_token_bans: list[int] | str = []
    ban_eos_token: bool = False
    token_ban_ranges: Annotated[list[tuple[list[int], Count, Count]], Meta(max_length=1024)] = []
    banned_strings: Phrases = []
    banned_phrases: Phrases = []
    bad_words: Phrases = []

    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Source | None = None
    guided_choice: Options | None = None
    guided_grammar: Source | None = None
    guided_whitespace_pattern: Whitespace | None = None
    json_schema: Schema | None = None  # These three are llama.cpp's, Kobold's and TabbyAPI's names.
    grammar: Source | None = None
    grammar_string: Source | None = None

    sampler_priority: Order = []
    sampler_order: Order = []
    temperature_last: bool = False
    dry_multiplier: Amount = 0.0
    dry_base: Annotated[float, Meta(ge=1, le=1000)] = 1.75
    dry_allowed_length: Match = 2
    dry_range: Annotated[int, Meta(ge=-1)] = 0
    dry_penalty_last_n: Annotated[int, Meta(ge=-1)] = 0
    dry_sequence_breakers: Phrases | Annotated[str, Meta(max_length=2**14)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=MIN_REPETITION_PENALTY, le=MAX_REPETITION_PENALTY)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    no_repeat_ngram_size: Match = 0
    temperature: Temperature | None = None
    dynatemp_min: Temperature = 0.0
    dynatemp_max: Temperature = 0.0
    dynatemp_exponent: Amount = 1.0
    nsigma: Amount = 0.0
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Share | None = None
    top_a: Amount = 0.0
    min_p: Share | None = None
    tfs: Share = 1.0
    eta_cutoff: Amount = 0.0
    epsilon_cutoff: Amount = 0.0
    typical_p: Share = 1.0
    smoothing_factor: Amount = 0.0
    smoothing_curve: Amount = 1.0
    xtc_probability: Share = 0.0
    xtc_threshold: Amount = 0.1
    mirostat_mode: Literal[0, 1, 2] = 0  # Both versions aim at the same surprise, so 1 runs as 2.
    mirostat_tau: Amount = 0.0
    mirostat_eta: Amount = 0.0
    skew: Annotated[float, Meta(ge=-20, le=20)] = 0.0

    @property
    def own_seed(self) -> int | None:
        return None if self.seed == -1 else self.seed

    @property
    def width(self) -> int:
        """The sequences that each prompt gets, of which `n` are returned."""
        return self.best_of or self.n

    def is_slow(self) -> bool:
        """Bans search the vocabulary, and a constraint is compiled."""
        return bool(self.banned_strings or self.banned_phrases or self.bad_words) or self.may_constrain()

    def may_constrain(self) -> bool:
        return any(_constraints_of(self))


def split_texts(given: OneOrSeveralTexts, field: str) -> list[str | list[int]]:
    if isinstance(given, str) or set(map(type, given)) == {int}:
        return [given]  # type: ignore[list-item]
    if len(texts := [text for text in given if not isinstance(text, int)]) < len(given):
        raise BadRequestError(field, f"a list holds either token ids or whole {field}s, not both")
    return texts
