"""From a body and its prompts to the internal request."""

import dataclasses

from msgspec.structs import replace

from cypris.bodies.bans import banned_phrases, with_bans
from cypris.bodies.constraints import answer_constraint, checked_grammar
from cypris.bodies.fields import SamplingBody
from cypris.bodies.order import stage_order
from cypris.bodies.samplers import samplers
from cypris.bodies.width import check_width
from cypris.calls.grammar import reply_grammar
from cypris.calls.tools import Layout
from cypris.errors import BadRequestError
from cypris.generation.request import Beams, GenerationRequest
from cypris.served_model import ServedModel
from cypris.text.prompt import Prompt
from cypris_proto.sampling import Sampling


def lower(
    body: SamplingBody,
    model: ServedModel,
    prompts: list[Prompt],
    prompt_field: str,
    *,
    max_tokens: int | None,
    temperature: float = 1.0,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    layout: Layout | None = None,
) -> GenerationRequest:
    """`temperature` is the route's default. A `layout` puts reasoning and calls around the answer's constraint."""
    require_generation(model)
    stop = _stops(body)
    stop_tokens = model.prompts.check_ids("stop_token_ids", body.stop_token_ids)
    defaults = {} if body.use_beam_search else {"temperature": temperature} | model.sampling_defaults
    sampling, phrases = samplers(body, model, defaults), banned_phrases(body, model)
    check_width(body, sampling)
    constraint, sequences = answer_constraint(body), len(prompts) * body.width
    if layout:
        layout = dataclasses.replace(layout, constrained=constraint is not None)
        constraint = reply_grammar(layout, model.chat.controls, model.grammars, constraint)
    if constraint:
        sampling = replace(sampling, grammar=checked_grammar(constraint, body, model, sequences))
    sampling = with_bans(sampling, body, model, phrases, sequences)
    prompts = _truncated(prompts, body, model.max_model_len, max_tokens)
    _check_whole_spans(prompts, prompt_field, model.longest_span)
    request = GenerationRequest(
        prompts=prompts,
        prompt_field=prompt_field,
        sampling=replace(sampling, logprobs=logprobs, prompt_logprobs=prompt_logprobs),
        n=body.n,
        best_of=body.best_of,
        beams=Beams(body.length_penalty, body.early_stopping) if body.use_beam_search else None,
        seed=body.own_seed,
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        stop=stop,
        stop_tokens=stop_tokens,
        ignore_eos=body.ignore_eos and not constraint,  # A grammar holds the end off for as long as it can.
        include_stop=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
        phrases=phrases,
        cache_salt=body.cache_salt,
        layout=layout,
    )
    if request.beams and max_tokens is None:
        return dataclasses.replace(request, max_tokens=max(request.beam_room(), 1))
    return request


def require_generation(model: ServedModel) -> None:
    """Chats ask first, since such a model's lack of a template would hide the cause."""
    if not model.abilities.generates:
        scores = (pooling := model.abilities.pooling) and pooling.task == "score"
        uses = "/v1/rerank, /v1/score or LLM.score" if scores else "/v1/embeddings, /v1/rerank, /v1/score or LLM.embed"
        raise BadRequestError("model", f"it {'scores' if scores else 'embeds'} texts and does not generate; use {uses}")


def check_fields(body: SamplingBody) -> None:
    """For callers that have no model yet: raises for faults that `lower` would find with any."""
    plain = Sampling(temperature=1.0 if body.temperature is None else body.temperature)
    _stops(body)
    answer_constraint(body)
    _check_truncation(body)
    check_width(body, plain)
    stage_order(body, plain)


def _stops(body: SamplingBody) -> list[str]:
    if "" in (stops := [body.stop] if isinstance(body.stop, str) else body.stop):
        raise BadRequestError("stop", "a stop string must not be empty")
    return stops


def _check_truncation(body: SamplingBody) -> None:
    if body.truncate_prompt_tokens == 0:
        raise BadRequestError("truncate_prompt_tokens", "it must be 1 or more, or -1 for as many as fit")


def _truncated(prompts: list[Prompt], body: SamplingBody, context: int, max_tokens: int | None) -> list[Prompt]:
    _check_truncation(body)
    if (kept := body.truncate_prompt_tokens) == -1:
        kept = context - (max_tokens if max_tokens is not None and max_tokens < context else 1)
    return [prompt.last(kept) for prompt in prompts] if kept else prompts


def _check_whole_spans(prompts: list[Prompt], field: str, step_tokens: int) -> None:
    for prompt in prompts:
        for start, end in prompt.whole_spans:
            if end - start > step_tokens:
                what = "its prompt" if end - start == len(prompt.tokens) else "an image"
                problem = f"this model reads {what} in one step, and {end - start} tokens are more than a step's"
                raise BadRequestError(field, f"{problem} {step_tokens}: see --max-num-batched-tokens")
