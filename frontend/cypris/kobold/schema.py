"""Kobold's request bodies. The fields that it has under other names are renamed before they are parsed."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from cypris.bodies.fields import Amount, PromptBody, SamplingBody

# From Kobold's name to the shared one. Where a client sends both, Kobold's wins.
SPELLINGS = {
    "rep_pen": "repetition_penalty",
    "typical": "typical_p",
    "eps_cutoff": "epsilon_cutoff",
    "mirostat": "mirostat_mode",
    "sampler_seed": "seed",
    "stop_sequence": "stop",
    "banned_tokens": "banned_strings",
    "bypass_eos": "ignore_eos",
}

# Features that are refused unless they are empty or false.
LACKING = ("audio", "frmtadsnsp", "frmtrmblln", "frmtrmspch", "frmttriminc", "negative_prompt")

GenKey = Annotated[str, Meta(max_length=1024)]


class GenerateBody(SamplingBody, kw_only=True):
    prompt: str
    memory: str = ""  # It goes before the prompt, and stays when that is cut.
    genkey: GenKey = ""
    max_context_length: Annotated[int, Meta(ge=1)] | None = None
    max_length: Annotated[int, Meta(ge=1)] = 180
    dynatemp_range: Annotated[float, Meta(le=100)] = 0.0
    mirostat_tau: Amount = 5.0
    mirostat_eta: Amount = 0.1
    use_default_badwordsids: bool = False
    singleline: bool = False
    render_special: bool = False
    trim_stop: bool = True


class ImagesBody(PromptBody):
    """The part of a `GenerateBody` that is read first."""

    images: Sequence[str] = ()  # In base64. They go before the memory, and stay too.


class KeyBody(Struct):
    genkey: GenKey = ""


class CountBody(Struct):
    prompt: str
    special: bool = True


class SoftPromptBody(Struct):
    value: str = ""
