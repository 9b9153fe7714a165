"""The core's own check of a request. Frontends give the friendly errors; this one protects the workers."""

import math
from collections.abc import Collection, Iterator, Mapping

from cypris_proto.description import Abilities, Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.images import Image
from cypris_proto.sampling import MAX_BAN_CONTEXT, MAX_BANS, MAX_LOGIT_BIASES, MAX_MATCH, Sampling, Stage


def find_fault(
    request: TokenRequest, sizes: Sizes, vocab_size: int, max_logprobs: int, virtual_tokens: int = 0
) -> str | None:
    """Why the request would make a worker index out of bounds or the scheduler stall, if it would."""
    sampling, longest = request.sampling, request.prompt_len + request.max_tokens
    room = sizes.max_model_len - virtual_tokens
    if not 1 <= request.prompt_len <= len(request.tokens) <= longest <= room:
        return f"the prompt must not be empty and, with the output, must fit in {room} tokens"
    if fault := _sampler_fault(sampling):
        return fault
    grammar = sampling.grammar
    if grammar and not (grammar.end_tokens and set(grammar.end_tokens) <= set(request.stop_tokens)):
        return "a grammar needs end tokens, which must be among the stop tokens"
    if any(ids and not 0 <= min(ids) <= max(ids) < vocab_size for ids in _token_lists(request)):
        return f"token ids must be between 0 and {vocab_size - 1}"
    if len(sampling.logit_bias) > MAX_LOGIT_BIASES:
        return f"logit_bias holds at most {MAX_LOGIT_BIASES} tokens"
    if not (0 <= sampling.seed < 2**63 and 0 <= sampling.top_k <= vocab_size):
        return "seed or top_k is out of range"
    if any(not 0 <= (top or 0) <= max_logprobs for top in (sampling.logprobs, sampling.prompt_logprobs)):
        return f"logprobs must be between 0 and {max_logprobs}"
    spans = request.whole_spans
    if not _are_in_order(spans, request.prompt_len) or any(end - start > sizes.step_tokens for start, end in spans):
        return f"whole spans must lie in order within the prompt, each of at most {sizes.step_tokens} tokens"
    return None


def find_misuse(request: TokenRequest, abilities: Abilities, held: Mapping[bytes, Image]) -> str | None:
    """Like `find_fault`, for what only some models do."""
    if request.images and (fault := _image_fault(request, abilities, held)):
        return fault
    if not (pool := request.pool):
        return None if abilities.generates else "this model does not generate"
    length, sampling = request.prompt_len, request.sampling
    if not abilities.pooling:
        return "this model does not pool"
    if request.max_tokens or sampling.grammar or sampling.prompt_logprobs is not None:
        return "a request that pools has no output, grammar or scores"
    if not (0 <= pool.first < length and 0 <= (pool.second_segment or 0) <= length):
        return "a pool's positions must lie within the prompt"
    if abilities.pooling.is_encoder and request.whole_spans != [(0, length)]:
        return "an encoder's prompt must be one whole span"
    return None


def _token_lists(request: TokenRequest) -> Iterator[Collection[int]]:
    """All ids that a worker uses as indices."""
    sampling = request.sampling
    yield from (request.tokens, sampling.allowed_tokens or [], sampling.banned_tokens, sampling.logit_bias)
    yield [token for ban in sampling.bans for token in ban.tokens + ban.after]
    if sampling.dry:
        yield sampling.dry.breakers
    if sampling.grammar:
        yield sampling.grammar.end_tokens


def _image_fault(request: TokenRequest, abilities: Abilities, held: Mapping[bytes, Image]) -> str | None:
    if not (interface := abilities.images):
        return abilities.why_no_images
    if len(request.images) > interface.most_images:
        return f"a prompt holds at most {interface.most_images} images"
    if not _are_in_order([run for use in request.images for run in use.runs], request.prompt_len):
        return "images must lie in order within the prompt"
    for use in request.images:
        if not (image := held.get(use.digest)):
            return "an image was not sent before its request"
        if not 0 < use.features == image.features <= interface.most_features:
            return f"an image needs a token for each of its features, of which it has at most {interface.most_features}"
        if use.columns and not (0 < use.columns <= use.features and len(use.runs) == 1):
            return "an image with a grid must be one run that fills a row"
        if any(use.start < edge < use.end for span in request.whole_spans for edge in span):
            return "no whole span may begin or end within an image"
    return None


def _are_in_order(ranges: list[tuple[int, int]], length: int) -> bool:
    edges = [0, *(edge for each in ranges for edge in each), length]
    return edges == sorted(edges) and all(start < end for start, end in ranges)


def _sampler_fault(sampling: Sampling) -> str | None:
    bans, dry, dynamic, mirostat = sampling.bans, sampling.dry, sampling.dynamic_temperature, sampling.mirostat
    if len(sampling.order) != len(Stage) or len(set(sampling.order)) != len(Stage):
        return "the order must name each sampler once"
    if len(bans) > MAX_BANS or sum(len(ban.tokens) for ban in bans) > MAX_BANS:
        return f"bans hold at most {MAX_BANS} tokens"
    if sum(len(ban.after) for ban in bans) > MAX_BAN_CONTEXT:
        return f"banned phrases hold at most {MAX_BAN_CONTEXT} tokens"
    if any(min(ban.start, ban.end) < 0 for ban in bans):
        return "a ban's positions must not be negative"
    if not (0 <= sampling.no_repeat_ngram_size <= MAX_MATCH and 0 <= (dry.allowed_length if dry else 0) <= MAX_MATCH):
        return f"no_repeat_ngram_size and dry_allowed_length must be between 0 and {MAX_MATCH}"
    amounts = [sampling.nsigma, sampling.top_a, sampling.tfs, sampling.typical_p, sampling.xtc_threshold]
    amounts += [sampling.eta_cutoff, sampling.epsilon_cutoff, sampling.xtc_probability]
    amounts += [dry.multiplier, dry.base, dry.reach] if dry else []
    amounts += [dynamic.lowest, dynamic.highest, dynamic.exponent] if dynamic else []
    signed = [sampling.skew, sampling.smoothing_factor, sampling.smoothing_curve]
    signed += [mirostat.tau, mirostat.eta, mirostat.mu] if mirostat else []
    if min(amounts) < 0 or not all(map(math.isfinite, amounts + signed)):
        return "a sampler's setting is negative or not finite"
    return None
