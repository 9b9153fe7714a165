"""From a body's bans, in tokens and in text, to those that the device applies."""

from msgspec.structs import replace

from cypris.bodies.fields import SamplingBody
from cypris.errors import BadRequestError
from cypris.generation.bans import require_a_token
from cypris.generation.request import MOST_BAN_TOKENS, ban_tokens
from cypris.served_model import ServedModel
from cypris.text.phrases import BannedPhrases
from cypris_proto.sampling import MAX_BAN_CONTEXT, NEVER, Ban, Grammar, Sampling

# Shares of MAX_BANS. What they and the stop tokens leave is for the retries of a banned phrase.
MOST_RANGED_TOKENS = 1024
MOST_SPELLINGS = 1024
MOST_PHRASE_BYTES = 2**16


def banned_phrases(body: SamplingBody, model: ServedModel) -> BannedPhrases | None:
    strings = tuple(filter(None, body.banned_strings + body.banned_phrases))
    words = tuple(filter(None, (word.lstrip(" ") for word in body.bad_words)))
    if len("".join(strings + words).encode()) > MOST_PHRASE_BYTES:
        problem = f"banned strings and bad words are limited to {MOST_PHRASE_BYTES} bytes in all"
        raise BadRequestError("banned_strings" if strings else "bad_words", problem)
    return model.lexicon.phrases(strings, words) if strings or words else None


def with_bans(
    sampling: Sampling, body: SamplingBody, model: ServedModel, phrases: BannedPhrases | None, sequences: int
) -> Sampling:
    check = model.prompts.check_ids
    allowed = set(check("allowed_token_ids", body.allowed_token_ids))
    banned = set(check("custom_token_bans", _listed_ids(body.custom_token_bans)))
    bans, ends = _ranges(body, model), {*body.stop_token_ids, *model.end_tokens}
    if body.ban_eos_token:
        banned.update(model.end_tokens)
    if sampling.grammar:  # It must be able to end, whatever is banned.
        grammar = _within_bans(sampling.grammar, banned)
        sampling = replace(sampling, grammar=grammar)
        banned.difference_update(grammar.end_tokens)
        if allowed:
            allowed.update(grammar.end_tokens)
        ends.difference_update(model.end_tokens)  # The grammar holds these off, until it has no other way on.
    if body.min_tokens and ends:
        bans.append(Ban(sorted(ends), end=min(body.min_tokens, NEVER)))
    if phrases:
        banned.update(phrases.tokens)
        bans += _spellings(phrases, MOST_BAN_TOKENS // max(sequences, 1) - ban_tokens(bans))
    sampling = replace(sampling, allowed_tokens=sorted(allowed) or None, banned_tokens=sorted(banned), bans=bans)
    require_a_token(sampling, [], model.prompts.vocab_size)
    return sampling


def _within_bans(grammar: Grammar, banned: set[int]) -> Grammar:
    """If all its end tokens are banned, they come only where nothing else can."""
    if ends := [token for token in grammar.end_tokens if token not in banned]:
        return replace(grammar, end_tokens=ends)
    return replace(grammar, min_tokens=NEVER)


def _listed_ids(asked: list[int] | str) -> list[int]:
    try:
        return [int(token) for token in asked.split(",") if token.strip()] if isinstance(asked, str) else asked
    except ValueError:
        raise BadRequestError("custom_token_bans", "it must be a list of token ids") from None


def _ranges(body: SamplingBody, model: ServedModel) -> list[Ban]:
    if sum(len(tokens) for tokens, _, _ in body.token_ban_ranges) > MOST_RANGED_TOKENS:
        raise BadRequestError("token_ban_ranges", f"it holds at most {MOST_RANGED_TOKENS} tokens in all")
    return [
        Ban(model.prompts.check_ids("token_ban_ranges", tokens), start, min(start + length, NEVER))
        for tokens, start, length in body.token_ban_ranges
        if tokens and length and start < model.max_model_len
    ]


def _spellings(phrases: BannedPhrases, room: int) -> list[Ban]:
    """As many as the device takes, with `room` tokens in all. Leaving one out costs only a retry."""
    bans: list[Ban] = []
    context = 0
    for *before, last in phrases.spellings[:MOST_SPELLINGS]:
        if (context := context + len(before)) > MAX_BAN_CONTEXT or context + len(bans) >= room:
            break
        bans.append(Ban([last], after=before))
    return bans
