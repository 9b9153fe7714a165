"""From a request body to the internal request."""

import contextlib
import re
from typing import Any

import msgspec

from cypris.errors import BadRequestError
from cypris.generation import GenerationRequest, check_choice_count
from cypris.openai.schema import ChatBody, CompletionBody, GenerationBody, TokenizeBody
from cypris.served_model import ServedModel
from cypris_proto.sampling import Sampling

CHAT_TEMPERATURE = 0.7
LOWEST_TEMPERATURE = 0.01
LOWEST_TOP_P = 1e-9  # Keeps the likeliest token, as 0 should, and is not 0 in float32.
LARGEST_BIAS = 100.0


def split_prompts(body: CompletionBody) -> list[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    if set(map(type, body.prompt)) == {int}:
        return [body.prompt]  # type: ignore[list-item]
    prompts = [prompt for prompt in body.prompt if not isinstance(prompt, int)]
    if len(prompts) < len(body.prompt):
        raise BadRequestError("prompt", "a list holds either token ids or whole prompts, not both")
    check_choice_count(len(prompts), body.n, "prompt")
    return prompts


def completion_request(body: CompletionBody, model: ServedModel) -> GenerationRequest:
    prompts = [
        model.prompts.from_text(prompt, add_bos=body.adds_bos(True))
        if isinstance(prompt, str)
        else model.prompts.check_ids("prompt", prompt)
        for prompt in split_prompts(body)
    ]
    top = None if body.logprobs is False else _check_top("logprobs", int(body.logprobs), model)
    sampling = _sampling(body, model, 1.0, top, top if body.echo else None)
    return _request(body, model, prompts, "prompt", sampling, body.max_tokens)


def chat_request(body: ChatBody, model: ServedModel) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise BadRequestError("top_logprobs", "it needs logprobs to be true")
    top = _check_top("top_logprobs", body.top_logprobs, model) if body.logprobs else None
    sampling = _sampling(body, model, CHAT_TEMPERATURE, top, None)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return _request(body, model, [chat_prompt(body, body.messages, model)], "messages", sampling, max_tokens)


def chat_prompt(body: ChatBody | TokenizeBody, messages: list[dict[str, Any]], model: ServedModel) -> list[int]:
    turns = [plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    variables = {"documents": body.documents, "add_generation_prompt": body.add_generation_prompt}
    return model.prompts.from_messages(turns, variables | body.chat_template_kwargs, add_bos=body.adds_bos(False))


def plain_message(message: dict[str, Any], where: str) -> dict[str, Any]:
    """The message as templates expect it: content is a string, and a tool call's arguments are an object."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not re.fullmatch(r"[\w .-]{1,64}", role):
        raise BadRequestError(f"{where}.role", "it must be a name such as system, user or assistant")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str | None):
        raise BadRequestError(f"{where}.content", "it must be a string or a list of text parts")
    plain = {name: value for name, value in message.items() if value not in (None, [])}
    plain["content"] = content or ""
    for call in plain["tool_calls"] if isinstance(plain.get("tool_calls"), list) else []:
        with contextlib.suppress(TypeError, KeyError, ValueError, RecursionError):  # Broken history still renders.
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"], type=dict)
    return plain


def _part_text(part: Any, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise BadRequestError(where, 'this model takes only text parts: {"type": "text", "text": "..."}')


def _request(
    body: GenerationBody,
    model: ServedModel,
    prompts: list[list[int]],
    prompt_field: str,
    sampling: Sampling,
    max_tokens: int | None,
) -> GenerationRequest:
    if body.best_of not in (None, body.n):
        raise BadRequestError("best_of", "this release supports it only when it equals n")
    stop = [body.stop] if isinstance(body.stop, str) else body.stop
    if "" in stop:
        raise BadRequestError("stop", "a stop string must not be empty")
    if kept := body.truncate_prompt_tokens:
        prompts = [prompt[-kept:] for prompt in prompts]
    return GenerationRequest(
        prompts=prompts,
        prompt_field=prompt_field,
        sampling=sampling,
        n=body.n,
        seed=None if body.seed == -1 else body.seed,
        max_tokens=max_tokens,
        stop=stop,
        stop_tokens=model.prompts.check_ids("stop_token_ids", body.stop_token_ids),
        ignore_eos=body.ignore_eos,
        include_stop=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
    )


def _sampling(
    body: GenerationBody, model: ServedModel, temperature: float, logprobs: int | None, prompt_logprobs: int | None
) -> Sampling:
    def setting(name: str, fallback: float) -> float:
        asked: float | None = getattr(body, name)
        return model.sampling_defaults.get(name, fallback) if asked is None else asked

    temperature, top_k = setting("temperature", temperature), int(setting("top_k", 0))
    return Sampling(
        temperature=temperature and max(temperature, LOWEST_TEMPERATURE),
        top_k=top_k if 0 < top_k < model.prompts.vocab_size else 0,
        top_p=max(setting("top_p", 1.0), LOWEST_TOP_P),
        min_p=setting("min_p", 0.0),
        repetition_penalty=setting("repetition_penalty", 1.0),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=_logit_bias(body.logit_bias, model),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )


def _logit_bias(asked: dict[str, float], model: ServedModel) -> dict[int, float]:
    try:
        biases = {int(token): max(-LARGEST_BIAS, min(bias, LARGEST_BIAS)) for token, bias in asked.items()}
    except ValueError:
        raise BadRequestError("logit_bias", "its keys must be token ids") from None
    model.prompts.check_ids("logit_bias", list(biases))
    return biases


def _check_top(field: str, top: int, model: ServedModel) -> int:
    if top > model.max_logprobs:
        raise BadRequestError(field, f"the most is {model.max_logprobs}, set by --max-logprobs")
    return top
