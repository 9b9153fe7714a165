"""`SamplingParams`: the fields and ranges of the HTTP API's completion body, with vLLM's defaults."""

import copy
import inspect
import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import msgspec

from cypris.bodies.decoding import Body, decode_fields, parse
from cypris.bodies.fields import CONSTRAINT_FIELDS
from cypris.bodies.lowering import check_fields
from cypris.bodies.unsupported import EMPTY, OFF_VALUES, refuse_unsupported
from cypris.errors import ApiError, BadRequestError
from cypris.openai.schema import CompletionBody
from cypris.spelling import did_you_mean

ONLY_OVER_HTTP = ("model", "prompt", "stream", "stream_options", "echo", "return_tokens_as_token_ids")

# A request leaves these to the model, and vLLM's class does not.
VLLM_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
DEFAULTS: dict[str, Any] = {
    **{
        field.encode_name: field.default_factory() if callable(field.default_factory) else field.default
        for field in msgspec.structs.fields(CompletionBody)
        if field.encode_name not in ONLY_OVER_HTTP
    },
    **VLLM_DEFAULTS,
    "seed": None,
    "logprobs": None,
    "detokenize": True,
    "guided_decoding": None,  # The older name of structured_outputs.
}


class SamplingParams:
    """How to continue a prompt. It takes the fields of /v1/completions, and raises ValueError for a bad one.

    `max_tokens=None` is the rest of the context, and `detokenize=False` leaves the outputs' text empty.
    """

    __signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in DEFAULTS.items()]
    )

    def __init__(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, value)
        completion_body(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in DEFAULTS and name not in OFF_VALUES:
            raise ValueError(_no_such_field(name))
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """For a field that was not given. A list is kept from then on, since the caller may add to it."""
        if name not in DEFAULTS:
            raise AttributeError(_no_such_field(name))
        return vars(self).setdefault(name, copy.copy(DEFAULTS[name]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingParams) and DEFAULTS | vars(self) == DEFAULTS | vars(other)

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in vars(self).items() if repr(value) != repr(DEFAULTS.get(name)))
        return f"SamplingParams({', '.join(changed)})"

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass
class StructuredOutputsParams:
    """Give one of the first five. `json` is a schema, as a dict or in a string, or a Pydantic model."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    _: KW_ONLY
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None
    disable_fallback: bool = False  # There is one backend, so nothing falls back.


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    backend: str | None = None  # Any is taken for llguidance.


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        self.as_sampling_params()

    def as_sampling_params(self) -> SamplingParams:
        fields = dict(vars(self))
        return SamplingParams(n=fields.pop("beam_width"), use_beam_search=True, logprobs=0, **fields)


def completion_body(params: SamplingParams) -> CompletionBody:
    """With an empty prompt."""
    given = {name: value for name, value in vars(params).items() if value is not None}
    if older := given.pop("guided_decoding", None):
        if given.get("structured_outputs"):
            raise ValueError("guided_decoding: it conflicts with structured_outputs; give only one constraint")
        given["structured_outputs"] = older
    try:
        check_fields(body := python_body(VLLM_DEFAULTS | given | {"prompt": ""}, CompletionBody))
    except ApiError as error:
        raise ValueError(str(error)) from None
    if not body.use_beam_search and (body.length_penalty != 1 or body.early_stopping):
        raise ValueError("length_penalty and early_stopping need use_beam_search")
    return msgspec.structs.replace(body, max_tokens=None) if params.max_tokens is None else body


def with_guided_options(params: SamplingParams, options: Any) -> SamplingParams:
    """A copy, with the fields of a `guided_options_request`: a dict, or an object that has them as attributes."""
    params = copy.copy(params)
    for name, value in (options if isinstance(options, Mapping) else vars(options)).items():
        if not value or name == "guided_decoding_backend":
            continue
        if name == "guided_json_object":
            name, value = "response_format", {"type": "json_object"}
        elif not name.startswith("guided_"):
            raise ValueError(f"guided_options_request has no field {name!r}")
        if getattr(params, name, None) not in (None, value):
            raise ValueError(f"guided_options_request: it conflicts with the sampling_params' own {name}")
        setattr(params, name, value)
    return params


def python_body(fields: Mapping[str, Any], kind: type[Body]) -> Body:
    """By way of JSON, so that the API's own checks apply, without its allowances for chat programs."""
    plain = {}
    for name, value in fields.items():
        try:
            plain[name] = msgspec.to_builtins(value, str_keys=True, enc_hook=_plain)
        except (TypeError, RecursionError) as error:
            raise BadRequestError(name, str(error)) from None
    refuse_unsupported(decoded := decode_fields(json.dumps(plain).encode()), kind.__struct_fields__)
    idle = [name for name in CONSTRAINT_FIELDS if decoded.get(name) in EMPTY]
    return parse({name: value for name, value in decoded.items() if name not in idle}, kind)


def _no_such_field(name: str) -> str:
    return f"SamplingParams has no field {name!r}{did_you_mean(name, DEFAULTS)}"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # The numbers, strings and arrays of NumPy and torch.
        return value.tolist()
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # Pydantic's.
        return value.model_json_schema()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is not text, a number, a list or a dict")
