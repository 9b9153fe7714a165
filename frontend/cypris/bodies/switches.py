"""UIs send every field on every request, and have their own ways to say that a sampler is off."""

import functools
from typing import Any

import msgspec

from cypris.bodies.decoding import Json
from cypris.bodies.fields import CONSTRAINT_FIELDS
from cypris.bodies.unsupported import EMPTY

# An empty value of any type switches these off.
_SWITCHES = """
    allowed_token_ids bad_words banned_phrases banned_strings continue_final_message custom_token_bans dry_multiplier
    dynatemp_max dynatemp_min epsilon_cutoff eta_cutoff min_tokens mirostat_mode no_repeat_ngram_size nsigma
    sampler_order sampler_priority skew smoothing_factor token_ban_ranges top_a use_beam_search xtc_probability
    functions tools
"""
_OFF = dict.fromkeys([*_SWITCHES.split(), *CONSTRAINT_FIELDS], EMPTY) | {"tfs": (1,), "typical_p": (1,)}

# A bad value of these is ignored, unless one of the switches that they belong to is on.
_DETAILS = {
    "dry_base dry_allowed_length dry_range dry_penalty_last_n dry_sequence_breakers": ["dry_multiplier"],
    "dynatemp_exponent": ["dynatemp_min", "dynatemp_max", "dynatemp_range"],
    "smoothing_curve": ["smoothing_factor"],
    "xtc_threshold": ["xtc_probability"],
    "mirostat_tau mirostat_eta": ["mirostat_mode"],
    "guided_whitespace_pattern": ["guided_json", "json_schema", "structured_outputs"],
    "length_penalty early_stopping": ["use_beam_search"],
    "temperature_last ban_eos_token spaces_between_special_tokens return_tokens_as_token_ids": [],
    "reasoning_effort enable_thinking include_reasoning": [],
    "parallel_tool_calls": ["tools"],
}
_SWITCHES_OF = {name: switches for names, switches in _DETAILS.items() for name in names.split()}
_WITHOUT_BEAMS = {"length_penalty": 1, "early_stopping": False}


def without_idle(sent: Json, kind: type[msgspec.Struct]) -> tuple[Json, set[str]]:
    """The fields to parse as a `kind`, and the sent ones that are understood."""
    fields, understood, types = {}, set(), _types(kind)
    for name, value in sent.items():
        if value in _OFF.get(name, ()):
            understood.add(name)
        elif name in types and (name not in _SWITCHES_OF or _counts(name, sent, types)):
            fields[name] = value
            understood.add(name)
    return fields, understood


def fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


def _counts(name: str, sent: Json, types: Json) -> bool:
    if any(sent.get(switch) for switch in _SWITCHES_OF[name] if switch in types):
        return True
    return sent[name] == _WITHOUT_BEAMS.get(name, sent[name]) and fits(sent[name], types[name])


@functools.cache
def _types(kind: type[msgspec.Struct]) -> Json:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}
