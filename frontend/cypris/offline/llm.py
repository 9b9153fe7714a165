"""The `LLM` class."""

import functools
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from cypris.offline.adapters import LoRARequest, LoRAs, SoftPrompts, list_wishes
from cypris.offline.arguments import read_arguments, refuse_lacking
from cypris.offline.engine import LocalEngine
from cypris.offline.generating import Answer, Completer, Reader, Settings
from cypris.offline.outputs import BeamSearchOutput, RequestOutput, beam_search_output
from cypris.offline.params import BeamSearchParams, SamplingParams, completion_body, with_guided_options
from cypris.offline.pooling import EmbeddingRequestOutput, Pooler, PoolingParams, ScoringRequestOutput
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
from cypris.openai.schema import CompletionBody
from cypris.served_model import ServedModel
from cypris_proto.adapters import Adapter

Params = SamplingParams | Sequence[SamplingParams] | None

KEPT_TEMPLATES = 4  # That calls have given, each for one tokenizer.


class LLM:
    """A model in an engine process of its own. Any thread may call it, and their prompts run together.

    It takes the engine's options of `cypris run`, with _ for -: `LLM(model, tensor_parallel_size=2)`.
    The engine ends with `close`, with a `with` block, with this object, or with the program.
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any) -> None:
        given = {"model": os.fspath(model), "tokenizer": tokenizer, "disable_log_stats": True} | options
        self._engine = LocalEngine(*read_arguments(given))
        self._completer = Completer(self._engine)
        self._pooler = Pooler(self._engine)
        self._with_template = functools.lru_cache(KEPT_TEMPLATES)(with_template)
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
        lora_request: LoRAs = None,
        prompt_adapter_request: SoftPrompts = None,
        *,
        guided_options_request: Any = None,
        **lacking: Any,
    ) -> list[RequestOutput]:
        """A result for each prompt, in their order. All are checked before any runs, but for their images.

        A prompt is text, token ids, {"prompt": ...} or {"prompt_token_ids": ...}, to which images are added as
        "multi_modal_data": {"image": ...}. Like the sampling, an adapter is for all prompts, or in a list with one, or
        None, for each.
        """
        refuse_lacking("generate", lacking)
        inputs, adapters = list_prompts(prompts, prompt_token_ids), (lora_request, prompt_adapter_request)
        guide = guided_options_request
        answers = self._answer("prompt", inputs, read_prompt, sampling_params, adapters, use_tqdm, guide)
        return [answer.result for answer in answers]

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: LoRAs = None,
        *,
        prompt_adapter_request: SoftPrompts = None,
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
        inputs, adapters = list_conversations(messages), (lora_request, prompt_adapter_request)

        def read(model: ServedModel, given: Any, body: CompletionBody) -> Read:
            return read_conversation(self._with_template(model, chat_template), given, body, fields)

        answers = self._answer("conversation", inputs, read, sampling_params, adapters, use_tqdm)
        return [answer.result for answer in answers]

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        use_tqdm: bool = False,
        *,
        lora_request: LoRAs = None,
        prompt_adapter_request: SoftPrompts = None,
        **lacking: Any,
    ) -> list[BeamSearchOutput]:
        refuse_lacking("beam_search", lacking)
        inputs, adapters = list_prompts(prompts, None), (lora_request, prompt_adapter_request)
        answers = self._answer("prompt", inputs, read_prompt, params.as_sampling_params(), adapters, use_tqdm)
        return [beam_search_output(*answer) for answer in answers]

    def embed(
        self,
        prompts: Prompts | None = None,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: bool = True,
        **settings: Any,
    ) -> list[EmbeddingRequestOutput]:
        """An embedding of each prompt, in their order. `settings` are the fields of `PoolingParams`."""
        return self._pooler.embed(list_prompts(prompts, prompt_token_ids), pooling_params, settings, use_tqdm)

    encode = embed  # Aphrodite's name.

    def score(
        self,
        queries: Prompts,
        documents: Prompts,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **settings: Any,
    ) -> list[ScoringRequestOutput]:
        """A score of each document, against one query or against its own: a cross-encoder's, or else the cosine."""
        sides = [list_prompts(queries, None), list_prompts(documents, None)]
        return self._pooler.score(sides, pooling_params, settings, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when a call gives none: the model's generation_config.json."""
        return SamplingParams(**self._engine.catalog.base.sampling_defaults)

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Any:
        """The model's tokenizer or an adapter's, as one of transformers'. Only this imports that library."""
        if lora_request is None:
            return self._tokenizer
        self._engine.require_alive()
        return _as_transformers(self._completer.model(*list_wishes(lora_request, None, 1)))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return _as_transformers(self._engine.catalog.base)

    def _answer(
        self,
        noun: str,
        inputs: list[Any],
        read: Reader,
        params: Params,
        adapters: tuple[LoRAs, SoftPrompts],
        shown: bool,
        guide: Any = None,
    ) -> list[Answer]:
        self._engine.require_alive()
        settings = functools.partial(_settings, params, guide, self._engine.catalog.base.sampling_defaults)
        return self._completer.answer(noun, inputs, read, settings, list_wishes(*adapters, len(inputs)), shown)


def _settings(
    params: Params, guide: Any, defaults: dict[str, float], adapters: list[Adapter | None]
) -> Iterator[Settings]:
    """For each prompt. Without `params`, its adapter's defaults apply, or else the model's."""

    def settings(each: SamplingParams) -> Settings:
        return completion_body(with_guided_options(each, guide) if guide else each), each.detokenize

    count = len(adapters)
    if params is None:
        usual = settings(SamplingParams(**defaults))
        texts = (adapter and adapter.description.text for adapter in adapters)
        return (settings(SamplingParams(**text.sampling_defaults)) if text else usual for text in texts)
    if isinstance(params, SamplingParams):
        return itertools.repeat(settings(params), count)
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise TypeError("sampling_params must be a SamplingParams, or a list of them")
    if len(params) != count:
        raise ValueError(f"there are {len(params)} sampling_params for {count} prompts: give one, or one for each")
    return map(settings, params)


def _as_transformers(model: ServedModel) -> Any:
    import tokenizers
    import transformers

    files = model.tokenizer_files
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_buffer(files.definition),
        chat_template=files.chat_template,
        model_max_length=model.max_model_len,
        **files.special_tokens,
    )
