"""From a request body to the internal request."""

from collections.abc import Callable

from cypris.bodies.fields import split_texts
from cypris.bodies.lowering import lower, require_generation
from cypris.calls.tools import Layout
from cypris.errors import BadRequestError
from cypris.generation import GenerationRequest, check_choice_count
from cypris.images.deferring import NeedsImages, Result, after_images
from cypris.images.pictures import Picture
from cypris.openai.media import pictures_in, with_pictures
from cypris.openai.messages import check_arguments_size, plain_message, written_text
from cypris.openai.schema import ChatBody, CompletionBody, GenerationBody
from cypris.openai.tools import read_tool_use
from cypris.served_model import ServedModel
from cypris.text.prompt import Prompt

CHAT_TEMPERATURE = 0.7


def completion_request(body: CompletionBody, model: ServedModel) -> GenerationRequest:
    return continuation_request(body, model, [plain_prompt(given, body, model) for given in split_prompts(body)])


def continuation_request(
    body: CompletionBody, model: ServedModel, prompts: list[Prompt], layout: Layout | None = None
) -> GenerationRequest:
    """The body's settings, for prompts that are built already. With a `layout`, they are chats."""
    top = None if body.logprobs is False else _check_top("logprobs", int(body.logprobs), model)
    tops = [count for count in (top if body.echo else None, _prompt_top(body, model)) if count is not None]
    _check_streaming(body)
    return lower(
        body,
        model,
        prompts,
        "prompt",
        layout=layout,
        max_tokens=body.max_tokens,
        logprobs=top,
        prompt_logprobs=max(tops, default=None),
    )


def split_prompts(body: CompletionBody) -> list[str | list[int]]:
    prompts = split_texts(body.prompt, "prompt")
    if len(prompts) > 1:  # Before they are tokenized.
        check_choice_count(len(prompts), body.n, "prompt")
    return prompts


def plain_prompt(given: str | list[int], body: CompletionBody, model: ServedModel) -> Prompt:
    if isinstance(given, str):
        return Prompt(model.prompts.from_text(given, add_bos=body.adds_bos(True)))
    return Prompt(model.prompts.check_ids("prompt", given))


def after_chat_images(body: ChatBody, model: ServedModel, work: Callable[[], Result]) -> Result | NeedsImages[Result]:
    """For work that builds the chat's prompt."""
    return after_images(model, find_pictures(body, model), body.cache_salt, work)


def find_pictures(body: ChatBody, model: ServedModel) -> list[Picture]:
    """They take the places of the body's image parts, if the model sees."""
    if not model.abilities.images:
        return []
    body.messages = [with_pictures(message, f"messages[{index}]") for index, message in enumerate(body.messages)]
    model.prompts.check_image_count(len(pictures := pictures_in(body.messages)))
    return pictures


def chat_request(body: ChatBody, model: ServedModel) -> GenerationRequest:
    require_generation(model)
    if body.top_logprobs and not body.logprobs:
        raise BadRequestError("top_logprobs", "it needs logprobs to be true")
    if isinstance(body.logprobs, bool) or body.top_logprobs:
        top = _check_top("top_logprobs", body.top_logprobs, model)
    else:  # A number, as completions take it.
        top = _check_top("logprobs", body.logprobs, model)
    _check_streaming(body)
    prompt = chat_prompt(body, model)
    return lower(
        body,
        model,
        [prompt],
        "messages",
        layout=chat_layout(body, prompt.tokens, model),
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        temperature=CHAT_TEMPERATURE,
        logprobs=top if body.logprobs else None,
        prompt_logprobs=_prompt_top(body, model),
    )


def chat_prompt(body: ChatBody, model: ServedModel) -> Prompt:
    if body.continue_final_message and body.add_generation_prompt:
        raise BadRequestError("continue_final_message", "it needs add_generation_prompt to be false, or left out")
    check_arguments_size(body.messages)
    turns = [plain_message(message, f"messages[{at}]", model.abilities) for at, message in enumerate(body.messages)]
    variables = {"documents": body.documents, "add_generation_prompt": opens_a_turn(body)}
    variables |= model.chat.switches(body.enable_thinking, body.reasoning_effort) | body.chat_template_kwargs
    add_bos = body.adds_bos(model.chat.adds_bos)
    return model.chat.build(
        turns, read_tool_use(body), variables, add_bos=add_bos, open_ended=body.continue_final_message
    )


def chat_layout(body: ChatBody, prompt: list[int], model: ServedModel) -> Layout | None:
    continued = written_text(plain_message(body.messages[-1], "messages")) if body.continue_final_message else ""
    return model.chat.layout(prompt, read_tool_use(body), continued)


def opens_a_turn(body: ChatBody) -> bool:
    return body.add_generation_prompt is not False and not body.continue_final_message


def _check_streaming(body: GenerationBody) -> None:
    if body.stream and body.width > body.n and not body.use_beam_search:
        raise BadRequestError("best_of", "a stream needs it to equal n: the best are known only at the end")


def _prompt_top(body: GenerationBody, model: ServedModel) -> int | None:
    return None if body.prompt_logprobs is None else _check_top("prompt_logprobs", body.prompt_logprobs, model)


def _check_top(field: str, top: int, model: ServedModel) -> int:
    if top > model.max_logprobs:
        raise BadRequestError(field, f"the most is {model.max_logprobs}, set by --max-logprobs")
    return top
