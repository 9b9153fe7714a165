"""The core's own check of a request. Frontends give the friendly errors; this one protects the workers."""

from cypris_proto.description import Sizes
from cypris_proto.engine_messages import TokenRequest
from cypris_proto.sampling import MAX_LOGIT_BIASES


def find_fault(request: TokenRequest, sizes: Sizes, vocab_size: int, max_logprobs: int) -> str | None:
    """Why the request would make a worker index out of bounds or the scheduler stall, if it would."""
    sampling, longest = request.sampling, request.prompt_len + request.max_tokens
    if not 1 <= request.prompt_len <= len(request.tokens) <= longest <= sizes.max_model_len:
        return f"the prompt must not be empty and, with the output, must fit in {sizes.max_model_len} tokens"
    for ids in (request.tokens, sampling.logit_bias):
        if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
            return f"token ids must be between 0 and {vocab_size - 1}"
    if len(sampling.logit_bias) > MAX_LOGIT_BIASES:
        return f"logit_bias holds at most {MAX_LOGIT_BIASES} tokens"
    if not (0 <= sampling.seed < 2**63 and 0 <= sampling.top_k <= vocab_size):
        return "seed or top_k is out of range"
    if any(not 0 <= (top or 0) <= max_logprobs for top in (sampling.logprobs, sampling.prompt_logprobs)):
        return f"logprobs must be between 0 and {max_logprobs}"
    previous_end = 0
    for start, end in request.whole_spans:
        if not previous_end <= start < end <= min(request.prompt_len, start + sizes.step_tokens):
            return f"whole spans must lie in order within the prompt, each of at most {sizes.step_tokens} tokens"
        previous_end = end
    return None
