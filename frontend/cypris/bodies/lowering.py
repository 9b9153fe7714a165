"""From a body and its prompts to the internal request."""

import dataclasses

from msgspec.structs import replace

from cypris.bodies.bans import banned_phrases, with_bans
from cypris.bodies.constraints import answer_constraint, checked_grammar
from cypris.bodies.fields import SamplingBody
from cypris.bodies.order import stage_order
from cypris.bodies.samplers import samplers
from cypris.calls.grammar import reply_grammar
from cypris.calls.tools import Layout
from cypris.errors import BadRequestError
from cypris.generation.beams import MOST_STOP_TOKENS, WIDEST_SEARCH
from cypris.generation.request import Beams, GenerationRequest
from cypris.images.placing import Prompt
from cypris.served_model import ServedModel
from cypris_proto.sampling import Sampling

_BAN_FIELDS = (
    "allowed_token_ids custom_token_bans ban_eos_token token_ban_ranges banned_strings banned_phrases bad_words"
)
_FIELD_OF_SETTING = {"dry": "dry_multiplier", "dynamic_temperature": "dynatemp_max", "mirostat": "mirostat_mode"}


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
    _check_width(body, sampling)
    constraint, sequences = answer_constraint(body), len(prompts) * (body.best_of or body.n)
    if layout:
        layout = dataclasses.replace(layout, constrained=constraint is not None)
        constraint = reply_grammar(layout, model.chat.controls, model.grammars, constraint)
    if constraint:
        sampling = replace(sampling, grammar=checked_grammar(constraint, body, model, sequences))
    sampling = with_bans(sampling, body, model, phrases, sequences)
    prompts = _truncated(prompts, body.truncate_prompt_tokens, model.max_model_len, max_tokens)
    _check_whole_spans(prompts, prompt_field, model.longest_span)
    request = GenerationRequest(
        prompts=[prompt.tokens for prompt in prompts],
        prompt_field=prompt_field,
        sampling=replace(sampling, logprobs=logprobs, prompt_logprobs=prompt_logprobs),
        n=body.n,
        best_of=body.best_of,
        beams=Beams(body.length_penalty, body.early_stopping) if body.use_beam_search else None,
        seed=None if body.seed == -1 else body.seed,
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
        marked=next((prompt for prompt in prompts if prompt.images or prompt.whole_spans), None),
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
    _truncated([], body.truncate_prompt_tokens, 0, None)
    _check_width(body, plain)
    stage_order(body, plain)


def _stops(body: SamplingBody) -> list[str]:
    if "" in (stops := [body.stop] if isinstance(body.stop, str) else body.stop):
        raise BadRequestError("stop", "a stop string must not be empty")
    return stops


def _truncated(prompts: list[Prompt], kept: int | None, context: int, max_tokens: int | None) -> list[Prompt]:
    if kept == 0:
        raise BadRequestError("truncate_prompt_tokens", "it must be 1 or more, or -1 for as many as fit")
    if kept == -1:
        kept = context - (max_tokens if max_tokens is not None and max_tokens < context else 1)
    return [_last(prompt, kept) for prompt in prompts] if kept else prompts


def _last(prompt: Prompt, kept: int) -> Prompt:
    """An image that would be cut goes whole."""
    cut = max(len(prompt.tokens) - kept, 0)
    cut = max([cut, *(use.end for use in prompt.images if use.start < cut)])
    uses = [use.moved(-cut) for use in prompt.images if use.start >= cut]
    spans = [(max(start - cut, 0), end - cut) for start, end in prompt.whole_spans if end > cut]
    return Prompt(prompt.tokens[cut:], uses, spans, {use.digest: prompt.image_data[use.digest] for use in uses})


def _check_whole_spans(prompts: list[Prompt], field: str, step_tokens: int) -> None:
    for prompt in prompts:
        for start, end in prompt.whole_spans:
            if end - start > step_tokens:
                what = "its prompt" if end - start == len(prompt.tokens) else "an image"
                problem = f"this model reads {what} in one step, and {end - start} tokens are more than a step's"
                raise BadRequestError(field, f"{problem} {step_tokens}: see --max-num-batched-tokens")


def _check_width(body: SamplingBody, sampling: Sampling) -> None:
    width = body.best_of or body.n
    if width < body.n:
        raise BadRequestError("best_of", "it must not be less than n")
    if body.use_beam_search:
        if width > WIDEST_SEARCH:
            raise BadRequestError("best_of" if body.best_of else "n", f"a search has at most {WIDEST_SEARCH} beams")
        if len(body.stop_token_ids) > MOST_STOP_TOKENS:
            raise BadRequestError("stop_token_ids", f"a beam search takes at most {MOST_STOP_TOKENS}")
        _refuse_samplers(body, sampling)
    elif width > body.n and sampling.temperature == 0:
        raise BadRequestError("best_of", "at temperature 0 all sequences are the same; leave it out, or use beams")


def _refuse_samplers(body: SamplingBody, sampling: Sampling) -> None:
    """Beams follow the model's own probabilities. Aphrodite's clients say so with temperature 0, and vLLM's with 1."""
    plain = Sampling(temperature=sampling.temperature and 1.0, order=sampling.order)
    used = [name for name in Sampling.__struct_fields__ if getattr(sampling, name) != getattr(plain, name)]
    if used := used or [name for name in _BAN_FIELDS.split() if getattr(body, name)]:
        problem = "beam search follows the model's own probabilities; switch either off"
        raise BadRequestError(_FIELD_OF_SETTING.get(used[0], used[0]), problem)
