"""The rules for several sequences to a prompt: n, best_of and beam search."""

from cypris.bodies.fields import SamplingBody
from cypris.errors import BadRequestError
from cypris_proto.sampling import Sampling

WIDEST_SEARCH = 64
MOST_STOP_TOKENS = 64  # Of a beam search, each step of which asks for a score more for each.
NOT_WITH_BEAMS = "beam search follows the model's own probabilities; switch either off"

_BAN_FIELDS = (
    "allowed_token_ids custom_token_bans ban_eos_token token_ban_ranges banned_strings banned_phrases bad_words"
)
_FIELD_OF_SETTING = {"dry": "dry_multiplier", "dynamic_temperature": "dynatemp_max", "mirostat": "mirostat_mode"}


def check_width(body: SamplingBody, sampling: Sampling) -> None:
    if body.width < body.n:
        raise BadRequestError("best_of", "it must not be less than n")
    if body.use_beam_search:
        _check_beams(body, sampling)
    elif body.width > body.n and sampling.temperature == 0:
        raise BadRequestError("best_of", "at temperature 0 all sequences are the same; leave it out, or use beams")


def _check_beams(body: SamplingBody, sampling: Sampling) -> None:
    if body.width > WIDEST_SEARCH:
        raise BadRequestError("best_of" if body.best_of else "n", f"a search has at most {WIDEST_SEARCH} beams")
    if len(body.stop_token_ids) > MOST_STOP_TOKENS:
        raise BadRequestError("stop_token_ids", f"a beam search takes at most {MOST_STOP_TOKENS}")
    # Aphrodite's clients ask for the model's own probabilities with temperature 0, and vLLM's with 1.
    plain = Sampling(temperature=sampling.temperature and 1.0, order=sampling.order)
    samplers = [name for name in Sampling.__struct_fields__ if getattr(sampling, name) != getattr(plain, name)]
    bans = [name for name in _BAN_FIELDS.split() if getattr(body, name)]
    if used := samplers + bans:
        raise BadRequestError(_FIELD_OF_SETTING.get(used[0], used[0]), NOT_WITH_BEAMS)
