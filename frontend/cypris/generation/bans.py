"""Whether a request's bans leave the model anything to say."""

from cypris.errors import BadRequestError
from cypris_proto.sampling import Sampling


def leaves_a_token(sampling: Sampling, made: list[int], vocab_size: int) -> bool:
    """Whether any may follow the output so far."""
    banned = set(sampling.banned_tokens)
    for ban in sampling.bans:
        if ban.start <= len(made) < ban.end and (not ban.after or made[-len(ban.after) :] == ban.after):
            banned.update(ban.tokens)
    return not banned.issuperset(sampling.allowed_tokens) if sampling.allowed_tokens else len(banned) < vocab_size


def require_a_token(sampling: Sampling, made: list[int], vocab_size: int) -> None:
    if not leaves_a_token(sampling, made, vocab_size):
        field = "allowed_token_ids" if sampling.allowed_tokens else "custom_token_bans"
        problem = f"the request's bans of tokens and strings leave no token to pick at output position {len(made)}"
        raise BadRequestError(field, problem)
