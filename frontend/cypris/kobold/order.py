"""Kobold's `sampler_order`, whose seven ids are not Aphrodite's."""

from collections.abc import Sequence

from cypris.errors import BadRequestError
from cypris_proto.sampling import Sampling, Stage

Order = Sequence[int | str]

TOP_K, TOP_A, TOP_P, TFS, TYPICAL, TEMPERATURE, REP_PEN = range(7)

# An id also places its kin that have none. DRY stays first and XTC last, as in KoboldCpp.
STAGES: dict[int | str, list[Stage]] = {
    TOP_K: [],
    TOP_A: [Stage.TOP_A],
    TOP_P: [Stage.MIN_P],
    TFS: [Stage.TFS, Stage.ETA_CUTOFF, Stage.EPSILON_CUTOFF],
    TYPICAL: [Stage.TYPICAL_P],
    TEMPERATURE: [Stage.TEMPERATURE, Stage.QUADRATIC, Stage.TOP_NSIGMA],
    REP_PEN: [Stage.PENALTIES, Stage.NO_REPEAT_NGRAM],
}


def whole_order(asked: Order) -> Order:
    """Old presets have six ids: the penalty was then always first."""
    order = asked if REP_PEN in asked or not asked else [REP_PEN, *asked]
    if order and (len(order), set(order)) != (len(STAGES), set(STAGES)):
        raise BadRequestError("sampler_order", "it must hold each of 0 to 6 once, such as [6, 0, 1, 3, 4, 2, 5]")
    return order


def stage_names(order: Order, top_p: float) -> list[int | str]:
    """Top-k and top-p are one stage here. It stands where top-p does, unless that is off."""
    place = TOP_P if top_p < 1 else TOP_K
    return [stage.name for sampler in order for stage in [Stage.TOP_P_TOP_K] * (sampler == place) + STAGES[sampler]]


def moves_top_k(order: Order, sampling: Sampling) -> bool:
    """Whether joining top-p takes top-k past a sampler that is on. Temperature does not change what it keeps."""
    if not order or not sampling.top_k or sampling.top_p == 1:
        return False
    busy = set(sampling.busy_stages()) - {Stage.TEMPERATURE, Stage.QUADRATIC}
    first, last = order.index(TOP_K), order.index(TOP_P)
    return first > last or any(busy.intersection(STAGES[sampler]) for sampler in order[first:last])
