"""From a body's sampler fields to canonical settings. A sampler that is switched off leaves no trace in them."""

from typing import Any

import msgspec
from msgspec.structs import replace

from cypris.bodies.fields import MOST_PHRASES, Phrases, SamplingBody
from cypris.bodies.order import stage_order
from cypris.errors import BadRequestError
from cypris.served_model import ServedModel
from cypris_proto.sampling import Dry, DynamicTemperature, Mirostat, Sampling

LOWEST_TEMPERATURE = 0.01
LOWEST_SHARE = 1e-9  # Keeps one token, as 0 should, and is not 0 in float32.
LARGEST_BIAS = 100.0
CUTOFF_UNIT, LEAST_IN_UNITS = 1e-4, 0.1  # A cut-off below 0.1 is a probability.
DRY_BREAKERS = ("\n", ":", '"', "*")


def samplers(body: SamplingBody, model: ServedModel, defaults: dict[str, float]) -> Sampling:
    """`defaults` are for the fields that the body leaves out."""

    def setting(name: str, off: float) -> float:
        asked: float | None = getattr(body, name)
        return defaults.get(name, off) if asked is None else asked

    temperature, top_k = setting("temperature", 1.0), int(setting("top_k", 0))
    sampling = Sampling(
        temperature=temperature and max(temperature, LOWEST_TEMPERATURE),
        top_k=top_k if 0 < top_k < model.prompts.vocab_size else 0,
        top_p=max(setting("top_p", 1.0), LOWEST_SHARE),
        min_p=setting("min_p", 0.0),
        repetition_penalty=setting("repetition_penalty", 1.0),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=_logit_bias(body.logit_bias, model),
        dry=_dry(body, model) if body.dry_multiplier else None,
        no_repeat_ngram_size=body.no_repeat_ngram_size,
        nsigma=body.nsigma,
        top_a=body.top_a,
        tfs=max(body.tfs, LOWEST_SHARE),
        eta_cutoff=_cutoff(body.eta_cutoff),
        epsilon_cutoff=_cutoff(body.epsilon_cutoff),
        typical_p=max(body.typical_p, LOWEST_SHARE),
        skew=body.skew,
    )
    sampling = replace(sampling, **_switched_on(body))
    return replace(sampling, order=stage_order(body, sampling))


def _switched_on(body: SamplingBody) -> dict[str, Any]:
    """The settings that count only while their sampler is on."""
    settings: dict[str, Any] = {}
    if (body.dynatemp_min or body.dynatemp_max) and body.temperature != 0:
        lowest, highest = (max(end, LOWEST_TEMPERATURE) for end in (body.dynatemp_min, body.dynatemp_max))
        settings.update(
            temperature=1.0, dynamic_temperature=DynamicTemperature(lowest, highest, body.dynatemp_exponent)
        )
    if body.smoothing_factor:
        settings.update(smoothing_factor=body.smoothing_factor, smoothing_curve=body.smoothing_curve)
    if body.xtc_probability and body.xtc_threshold <= 0.5:  # No two tokens can both reach more.
        settings.update(xtc_probability=body.xtc_probability, xtc_threshold=body.xtc_threshold)
    if body.mirostat_mode:
        settings.update(mirostat=Mirostat(body.mirostat_tau, body.mirostat_eta, 2 * body.mirostat_tau))
    return settings


def _cutoff(asked: float) -> float:
    return asked if asked < LEAST_IN_UNITS else asked * CUTOFF_UNIT


def _logit_bias(asked: dict[str, float], model: ServedModel) -> dict[int, float]:
    try:
        biases = {int(token): max(-LARGEST_BIAS, min(bias, LARGEST_BIAS)) for token, bias in asked.items()}
    except ValueError:
        raise BadRequestError("logit_bias", "its keys must be token ids") from None
    model.prompts.check_ids("logit_bias", list(biases))
    return biases


def _dry(body: SamplingBody, model: ServedModel) -> Dry:
    reach = body.dry_range or body.dry_penalty_last_n
    return Dry(
        multiplier=body.dry_multiplier,
        base=body.dry_base,
        allowed_length=body.dry_allowed_length,
        reach=reach if 0 < reach < model.max_model_len else 0,
        breakers=model.lexicon.breakers(_breaker_texts(body.dry_sequence_breakers)),
    )


def _breaker_texts(asked: list[str] | str | None) -> tuple[str, ...]:
    if not isinstance(asked, str):
        return DRY_BREAKERS if asked is None else tuple(asked)
    try:
        listed = msgspec.json.decode(asked, type=list[str])
    except msgspec.DecodeError:
        listed = asked.split(",")
    try:
        return tuple(msgspec.convert(listed, Phrases))
    except msgspec.ValidationError:
        raise BadRequestError("dry_sequence_breakers", f"it holds at most {MOST_PHRASES} short strings") from None
