"""Adds what a step produced for a request to it, up to its stop."""

import math

from cypris_engine.request import Request
from cypris_engine.scheduling.grammars import failed_by_grammar
from cypris_proto.engine_messages import Output
from cypris_proto.sampling import INVALID_TOKEN
from cypris_proto.worker_messages import PromptScores, StepResult

NOT_FINITE = "the model's logits were not finite; with float16, try --dtype bfloat16"
ALL_BANNED = f"the request's bans and allowed tokens left no token to pick, or {NOT_FINITE}"
VECTOR_NOT_FINITE = "the model's output was not finite; with float16, try --dtype bfloat16"
IMAGE_FAILED = "the vision tower failed on an image, as the server's log then says"


def take_result(request: Request, result: StepResult, entry: int) -> Output:
    output = Output(request.id, [], request.cached_tokens)
    if entry in result.vectors:
        _take_vector(result.vectors[entry], output)
    if entry in result.prompt_scores:
        _take_prompt_scores(request, result.prompt_scores[entry], output)
    for token in result.tokens[entry]:
        if not output.finish:
            _take_token(request, token, output)
    if output.finish == "error" and entry in result.faults:
        failed_by_grammar(output, result.faults[entry])
    elif output.error and request.images:
        output.error = f"{IMAGE_FAILED}, or {output.error}"
    if entry in result.scores:
        output.scores = result.scores[entry][: len(output.tokens)]
    if entry in result.mirostat_mus and output.tokens:
        output.mirostat_mus = result.mirostat_mus[entry][: len(output.tokens)]
        request.keep_mu(output.mirostat_mus[-1])
    return output


def was_not_finite(request: Request, output: Output) -> bool:
    """Bans fail a request in the same way, but hardly without a short list of tokens to start from."""
    sampling = request.sampling
    if output.error is None or not output.error.endswith((NOT_FINITE, VECTOR_NOT_FINITE)):
        return False
    return ALL_BANNED not in output.error or (sampling.allowed_tokens is None and not sampling.grammar)


def _take_token(request: Request, token: int, output: Output) -> None:
    if token == INVALID_TOKEN:
        sampling = request.sampling
        has_bans = sampling.allowed_tokens is not None or sampling.banned_tokens or sampling.bans
        output.finish, output.error = "error", ALL_BANNED if has_bans else NOT_FINITE
        return
    if len(request.tokens) < request.max_len:  # A request that only scores its prompt wants no token.
        request.tokens.append(token)
        output.tokens.append(token)
        if token in request.stop_tokens:
            output.finish = "stop"
            return
    if len(request.tokens) >= request.max_len:
        output.finish = "length"


def _take_vector(vector: bytes, output: Output) -> None:
    if math.isfinite(sum(memoryview(vector).cast("f"))):
        output.finish, output.vector = "stop", vector
    else:
        output.finish, output.error = "error", VECTOR_NOT_FINITE


def _take_prompt_scores(request: Request, scored: PromptScores, output: Output) -> None:
    """After a preemption some positions are scored again; each is reported once."""
    output.prompt_scores = scored.scores[request.next_scored - scored.first :]
    request.next_scored += len(output.prompt_scores)
    if any(math.isnan(score.logprob) for score in output.prompt_scores):
        output.finish, output.error = "error", NOT_FINITE
