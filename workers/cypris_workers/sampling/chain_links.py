"""Turns a request's settings into its chain: the samplers that are on, in the order in which they apply."""

from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from cypris_kernels.sampling.chain import Op
from cypris_kernels.sampling.curves import COLDEST
from cypris_proto.sampling import Sampling, Stage

NO_PENALTIES = (1.0, 0.0, 0.0)
NO_TRUNCATION = (0.0, 1.0, 0.0)
MOST_LINKS = len(Stage) + 6  # Also two masks, the bans, mirostat, the draw and the end.
LARGEST, SMALLEST = 1e9, 1e-30  # Settings are kept within these, so that float32 can work with them.

penalties_of = attrgetter("repetition_penalty", "presence_penalty", "frequency_penalty")
_uncommon = attrgetter(*Sampling.__struct_fields__[Sampling.__struct_fields__.index("grammar") :])
_ALL_OFF = _uncommon(Sampling())


class Link(NamedTuple):
    op: Op
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0
    d: float = 0.0


def chain_of(sampling: Sampling) -> list[Link]:
    """Empty if the common kernels do the same."""
    if _uncommon(sampling) == _ALL_OFF:
        return []
    links = [Link(Op.MASK, 1)] if sampling.grammar else []
    if sampling.allowed_tokens is not None or sampling.banned_tokens:
        links.append(Link(Op.MASK))
    if targets := sum(len(ban.tokens) for ban in sampling.bans):
        links.append(Link(Op.BAN, targets, sum(len(ban.after) for ban in sampling.bans)))
    links += _merged(sampling)
    if sampling.temperature and (mirostat := sampling.mirostat):
        links += [Link(Op.MIROSTAT), Link(Op.DRAW, sampling.skew, mirostat.tau, mirostat.eta)]
    elif sampling.temperature and sampling.skew:
        links.append(Link(Op.DRAW, sampling.skew))
    if [link.op for link in links] in ([Op.SCALE], [Op.TRUNCATE], [Op.SCALE, Op.TRUNCATE]):
        return []
    return [Link(op, *map(_tamed, numbers)) for op, *numbers in links]


def nearest_common(sampling: Sampling) -> Sampling:
    """What the common kernels take to pick the same token as the chain, as often as they can."""
    if sampling.skew:  # Its draw does not use the tokens' noise.
        return replace(sampling, temperature=0)
    if sampling.temperature and (dynamic := sampling.dynamic_temperature):
        return replace(sampling, temperature=_tamed(max((dynamic.lowest + dynamic.highest) / 2, COLDEST.value)))
    return sampling


def _merged(sampling: Sampling) -> list[Link]:
    """The stages in order. Neighbours that one of the common kernels applies together become one link."""
    by_stage = _stages(sampling)
    links: list[Link] = []
    previous = None
    for stage in sampling.busy_stages():
        link = by_stage[stage]
        if (previous, stage, link.op) == (Stage.PENALTIES, Stage.TEMPERATURE, Op.SCALE):
            link = links.pop()._replace(d=link.d)
        elif (previous, stage) == (Stage.TOP_P_TOP_K, Stage.MIN_P):
            link = links.pop()._replace(c=link.c)
        links.append(link)
        previous = stage
    return links


def _stages(s: Sampling) -> dict[Stage, Link]:
    links = {
        Stage.PENALTIES: Link(Op.SCALE, s.repetition_penalty, s.presence_penalty, s.frequency_penalty, 1),
        Stage.TEMPERATURE: Link(Op.SCALE, *NO_PENALTIES, s.temperature),
        Stage.TOP_P_TOP_K: Link(Op.TRUNCATE, s.top_k, s.top_p),
        Stage.MIN_P: Link(Op.TRUNCATE, 0, 1, s.min_p),
        Stage.NO_REPEAT_NGRAM: Link(Op.NO_REPEAT, s.no_repeat_ngram_size),
        Stage.TOP_NSIGMA: Link(Op.NSIGMA, s.nsigma),
        Stage.TOP_A: Link(Op.TOP_A, s.top_a),
        Stage.TFS: Link(Op.TAIL_FREE, s.tfs),
        Stage.ETA_CUTOFF: Link(Op.ETA, s.eta_cutoff),
        Stage.EPSILON_CUTOFF: Link(Op.EPSILON, s.epsilon_cutoff),
        Stage.TYPICAL_P: Link(Op.TYPICAL, s.typical_p),
        Stage.QUADRATIC: Link(Op.SMOOTH, s.smoothing_factor, s.smoothing_curve),
        Stage.XTC: Link(Op.XTC, s.xtc_threshold, s.xtc_probability),
    }
    if dry := s.dry:
        base = max(dry.base, SMALLEST)
        links[Stage.DRY] = Link(Op.DRY, dry.multiplier, base, dry.allowed_length, dry.reach or LARGEST)
    if dynamic := s.dynamic_temperature:
        links[Stage.TEMPERATURE] = Link(Op.DYNAMIC_TEMPERATURE, dynamic.lowest, dynamic.highest, dynamic.exponent)
    return links


def _tamed(number: float) -> float:
    return min(max(number, SMALLEST), LARGEST) if number > 0 else max(number, -LARGEST)
