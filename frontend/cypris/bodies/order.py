"""The order of the samplers."""

from collections.abc import Sequence

from cypris.bodies.fields import SamplingBody
from cypris.errors import BadRequestError
from cypris_proto.sampling import DEFAULT_ORDER, Sampling, Stage

TEMPERATURE_LAST = (*(stage for stage in DEFAULT_ORDER if stage != Stage.TEMPERATURE), Stage.TEMPERATURE)

# Presets made for other servers name the parts of a stage, and samplers that have no place in the order here.
_OTHER_NAMES: dict[Stage | None, str] = {
    Stage.TOP_P_TOP_K: "top_p top_k",
    Stage.TFS: "tfs_z",
    Stage.TYPICAL_P: "typ_p typical",
    Stage.TEMPERATURE: "dynamic_temperature",
    Stage.PENALTIES: "repetition_penalty presence_penalty frequency_penalty",
    Stage.TOP_NSIGMA: "top_n_sigma nsigma",
    Stage.QUADRATIC: "quadratic_sampling",
    None: "mirostat encoder_repetition_penalty adaptive_p",
}
_STAGES = {name: stage for stage in Stage for name in (stage.name.lower(), str(stage.value))} | {
    name: stage for stage, names in _OTHER_NAMES.items() for name in names.split()
}


def stage_order(body: SamplingBody, sampling: Sampling) -> tuple[Stage, ...]:
    """Listed stages trade places among themselves. An order that moves only idle stages is the default one."""
    usual = TEMPERATURE_LAST if body.temperature_last else DEFAULT_ORDER
    listed = _read("sampler_priority", body.sampler_priority) or _read("sampler_order", body.sampler_order)
    if not listed and not body.temperature_last:
        return DEFAULT_ORDER
    turns = iter(listed)
    order = tuple(next(turns) if stage in listed else stage for stage in usual)
    busy = sampling.busy_stages()
    return DEFAULT_ORDER if [stage for stage in order if stage in busy] == busy else order


def _read(field: str, entries: Sequence[int | str]) -> list[Stage]:
    stages = []
    for name in (str(entry).strip().lower() for entry in entries):
        if name not in _STAGES:
            known = ", ".join(f"{stage.name.lower()} ({stage.value})" for stage in DEFAULT_ORDER)
            raise BadRequestError(field, f"{name[:64]!r} is not a sampler; they are {known}")
        if (stage := _STAGES[name]) is not None and stage not in stages:
            stages.append(stage)
    return stages
