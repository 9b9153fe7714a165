"""The `LLM` class."""

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from msgspec.structs import replace

from cypris.calls.tools import Layout
from cypris.errors import ApiError, BadRequestError
from cypris.generation import Delta, Generation
from cypris.generation.request import check_size
from cypris.offline.arguments import read_arguments, refuse_lacking
from cypris.offline.engine import EngineError, LocalEngine
from cypris.offline.feed import Job, feed
from cypris.offline.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput, request_output
from cypris.offline.params import BeamSearchParams, SamplingParams, completion_body, with_guided_options
from cypris.offline.progress import Progress
from cypris.offline.prompts import (
    Conversation,
    Prompts,
    Read,
    list_conversations,
    list_prompts,
    read_conversation,
    read_prompt,
    with_template,
)
from cypris.openai.requests import completion_request
from cypris.openai.schema import CompletionBody
from cypris.text.detokenizer import detokenize

Params = SamplingParams | Sequence[SamplingParams] | None
Reader = Callable[[Any, CompletionBody], Read]


@dataclass(frozen=True, slots=True)
class _Order:
    name: str  # For errors.
    prompt: str | None
    body: CompletionBody
    layout: Layout | None
    detokenize: bool


class LLM:
    """A model in an engine process of its own. Any thread may call it, and their prompts run together.

    It takes the engine's options of `cypris run`, with _ for -: `LLM(model, tensor_parallel_size=2)`.
    The engine ends with `close`, with a `with` block, with this object, or with the program.
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any) -> None:
        given = {"model": os.fspath(model), "tokenizer": tokenizer, "disable_log_stats": True} | options
        self._engine = LocalEngine(*read_arguments(given))
        self._model, self._ids = self._engine.model, itertools.count()
        self._with_template = functools.lru_cache(1)(functools.partial(with_template, self._model))
        weakref.finalize(self, self._engine.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns when the engine has given its memory back."""
        self._engine.close()
        self._with_template.cache_clear()

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: Params = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: bool = True,
        *,
        guided_options_request: Any = None,
        **lacking: Any,
    ) -> list[RequestOutput]:
        """A result for each prompt, in their order. All are checked before any runs.

        A prompt is text, token ids, {"prompt": ...} or {"prompt_token_ids": ...}.
        """
        refuse_lacking("generate", lacking)
        inputs = list_prompts(prompts, prompt_token_ids)
        return self._answer("prompt", inputs, read_prompt, sampling_params, use_tqdm, guided_options_request)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        **lacking: Any,
    ) -> list[RequestOutput]:
        """The same for one conversation or several. `chat_template` is Jinja text.

        `add_generation_prompt` is true unless the final message is continued. Tools are as in OpenAI's chats.
        """
        refuse_lacking("chat", lacking)
        fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
            "tools": tools or None,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
        }
        reader = functools.partial(read_conversation, self._with_template(chat_template), fields)
        return self._answer("conversation", list_conversations(messages), reader, sampling_params, use_tqdm)

    def beam_search(
        self, prompts: Prompts, params: BeamSearchParams, use_tqdm: bool = False, **lacking: Any
    ) -> list[BeamSearchOutput]:
        refuse_lacking("beam_search", lacking)
        results = self.generate(prompts, params.as_sampling_params(), use_tqdm=use_tqdm)
        return [BeamSearchOutput(list(self._beams(result))) for result in results]

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when a call gives none: the model's generation_config.json."""
        return SamplingParams(**self._model.sampling_defaults)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as one of transformers'. Only this imports that library."""
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import tokenizers
        import transformers

        files = self._model.tokenizer_files
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_buffer(files.definition),
            chat_template=files.chat_template,
            model_max_length=self._model.max_model_len,
            **files.special_tokens,
        )

    def _answer(
        self, noun: str, inputs: list[Any], read: Reader, params: Params, shown: bool, guide: Any = None
    ) -> list[RequestOutput]:
        self._engine.require_alive()
        orders: list[_Order] = []
        with Progress(len(inputs), f"{noun}s read", shown=shown, only_if_slow=True) as progress:
            for given, settings in zip(inputs, self._bodies(params, len(inputs), guide), strict=True):
                orders.append(self._order(f"{noun} {len(orders)}", given, read, *settings))
                progress.done += 1
                progress.draw()
        results: dict[int, RequestOutput] = {}
        jobs = (self._job(order, functools.partial(results.__setitem__, index)) for index, order in enumerate(orders))
        with Progress(len(orders), f"{noun}s", shown=shown) as progress:
            self._engine.run(feed(jobs, self._engine.rows, progress), progress.draw)
        return [results[index] for index in range(len(orders))]

    def _order(self, name: str, given: Any, read: Reader, body: CompletionBody, has_text: bool) -> _Order:
        """Only the tokens are kept, since lowered settings can be large."""
        try:
            text, body, layout = read(given, body)
            check_size(request := completion_request(body, self._model, layout), self._model.max_model_len)
        except ApiError as error:
            raise ValueError(f"{name}: {str(error).removeprefix('prompt: ')}") from None
        return _Order(name, text, replace(body, prompt=request.prompts[0]), layout, has_text)

    def _bodies(self, params: Params, count: int, guide: Any) -> Iterator[tuple[CompletionBody, bool]]:
        def settings(each: SamplingParams) -> tuple[CompletionBody, bool]:
            return completion_body(with_guided_options(each, guide) if guide else each), each.detokenize

        if params is None:
            params = self.get_default_sampling_params()
        if isinstance(params, SamplingParams):
            return itertools.repeat(settings(params), count)
        if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
            raise TypeError("sampling_params must be a SamplingParams, or a list of them")
        if len(params) != count:
            raise ValueError(f"there are {len(params)} sampling_params for {count} prompts: give one, or one for each")
        return map(settings, params)

    def _job(self, order: _Order, keep: Callable[[RequestOutput], None]) -> Job:
        request = completion_request(order.body, self._model, order.layout)
        generation = Generation(self._engine.client, self._model, request)
        request_id = str(next(self._ids))

        def finish(deltas: list[Delta]) -> None:
            keep(result := request_output(request_id, order.prompt, generation, deltas, self._model.prompts.vocabulary))
            for output in [] if order.detokenize else result.outputs:
                output.text = output.content = ""

        def fail(error: ApiError) -> NoReturn:
            raise (ValueError if isinstance(error, BadRequestError) else EngineError)(f"{order.name}: {error}")

        return Job(generation, finish, fail)

    def _beams(self, result: RequestOutput) -> Iterator[BeamSearchSequence]:
        for beam in result.outputs:
            tokens = result.prompt_token_ids + beam.token_ids
            text, ending = detokenize(self._model.prompts.vocabulary, tokens), (beam.finish_reason, beam.stop_reason)
            yield BeamSearchSequence(tokens, beam.logprobs or [], beam.cumulative_logprob or 0.0, text, *ending)
