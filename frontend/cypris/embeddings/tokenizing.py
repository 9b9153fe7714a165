"""Turns a request's texts into prompts as sentence-transformers does, a batch at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer, normalizers

from cypris.embeddings.frames import find_frame, share_room
from cypris.embeddings.request import PoolingRequest, Texts, longest_input
from cypris.errors import BadRequestError
from cypris.served_model import ServedModel
from cypris.text.prompt_builder import PromptBuilder
from cypris.text.sharing import build_like
from cypris.text.template_process import MOST_CHARACTERS
from cypris_proto.pooling import Pool, PoolingInterface

BATCH_CHARACTERS = 2**16
BATCH_TEXTS = 256
STANDARD_PROMPTS = {"query": "", "document": ""}  # Every model has these names.

_lower_casing: WeakKeyDictionary[PromptBuilder, Tokenizer] = WeakKeyDictionary()


class PoolingPrompt(NamedTuple):
    tokens: list[int]
    pool: Pool
    is_cut: bool


class Batch(NamedTuple):
    characters: int
    tokenize: Callable[[], list[PoolingPrompt]]  # On any thread. It raises for a text that the model cannot take.


class Tokenizing:
    """Prompts for `texts`, or for each with its query."""

    def __init__(self, model: ServedModel, request: PoolingRequest, texts: Texts, queries: Texts | None = None) -> None:
        assert model.abilities.pooling
        self._model, self._pooling, self._request = model, model.abilities.pooling, request
        self._texts, self._queries = texts, queries
        self._tokenizer = _tokenizer_of(model, self._pooling)
        self._frame = find_frame(self._tokenizer, pair=bool(queries), special=request.add_special_tokens)
        self._longest = min(longest_input(model), request.longest or model.max_model_len)
        if self._longest <= self._frame.size:
            problem = f"{self._longest} tokens leave no room beside the model's {self._frame.size} special ones"
            raise BadRequestError("truncate_prompt_tokens" if request.longest else texts.field, problem)
        self._lead = _find_prompt(self._pooling, (queries or texts).prompt_name)  # Before a pair's first text only.

    def batches(self) -> Iterator[Batch]:
        items, queries = self._texts.items, self._queries.items if self._queries else []
        start = size = 0
        for end, item in enumerate(items, 1):
            size += len(item) + (len(queries[end - 1]) if end <= len(queries) else 0)
            if size >= BATCH_CHARACTERS or end - start == BATCH_TEXTS or end == len(items):
                yield Batch(size, partial(self._prompts, range(start, end)))
                start, size = end, 0

    def _prompts(self, indexes: range) -> list[PoolingPrompt]:
        texts, queries = self._texts, self._queries
        if queries and len(queries.items) == 1:
            firsts = self._only_query * len(indexes)
        else:
            firsts = self._encode(queries or texts, indexes, self._lead)
        seconds = self._encode(texts, indexes, "") if queries else [[]] * len(indexes)
        return list(map(self._prompt, indexes, firsts, seconds))

    @cached_property
    def _only_query(self) -> list[list[int]]:
        assert self._queries
        return self._encode(self._queries, range(1), self._lead)

    @cached_property
    def _unpooled(self) -> int:
        """The tokens of the checkpoint's prompt and the special ones before it, where a mean leaves them out."""
        if self._pooling.pools_prompt or not self._lead:
            return 0
        alone = self._tokenizer.encode(self._lead, add_special_tokens=self._request.add_special_tokens).ids
        return len(alone) - bool(alone and alone[-1] in self._model.prompts.vocabulary.special)

    def _encode(self, texts: Texts, indexes: range, lead: str) -> list[list[int]]:
        items = texts.items[indexes.start : indexes.stop]
        for index, item in zip(indexes, items, strict=True):
            if len(item) > MOST_CHARACTERS:
                raise BadRequestError(f"{texts.field}[{index}]", f"it is longer than the limit of {MOST_CHARACTERS}")
        strings = [lead + item for item in items if isinstance(item, str)]
        encoded = iter(self._tokenizer.encode_batch_fast(strings, add_special_tokens=False))  # It releases the GIL.
        return [next(encoded).ids if isinstance(item, str) else item for item in items]

    def _prompt(self, index: int, first: list[int], second: list[int]) -> PoolingPrompt:
        texts, field = self._texts, f"{self._texts.field}[{index}]"
        is_text = isinstance(texts.items[index], str)
        before, between, after, second_segment = self._frame if is_text or self._queries else ([], [], [], None)
        added, whole = len(before) + len(between) + len(after), len(first) + len(second)
        if texts.most_tokens:
            first, second = (first, second[: texts.most_tokens]) if self._queries else (first[: texts.most_tokens], [])
        if (length := added + len(first) + len(second)) > self._longest:
            if not (is_text if self._request.truncate is None else self._request.truncate):
                problem = f"its {length} tokens are more than the maximum context length of {self._longest} tokens"
                raise BadRequestError(field, f"{problem}; truncate: true would cut it", "context_length_exceeded")
            kept = share_room(len(first), len(second), self._longest - added)
            first, second = self._cut(first, kept[0]), self._cut(second, kept[1])
        if not (tokens := self._model.prompts.check_ids(field, before + first + between + second + after)):
            raise BadRequestError(field, "it has no tokens")
        is_cut = len(tokens) - added < whole
        while self._pooling.reads_last_token and len(tokens) > 1 and tokens[-1] == self._pooling.unread_end:
            tokens.pop()
        last = len(tokens) - 1
        start = last if self._pooling.reads_last_token else min(self._unpooled * is_text, last)
        boundary = None if second_segment is None else min(len(before) + len(first) + second_segment, len(tokens))
        return PoolingPrompt(tokens, Pool(start, boundary), is_cut)

    def _cut(self, tokens: list[int], kept: int) -> list[int]:
        side = self._request.truncation_side or self._pooling.truncation_side
        return tokens[:kept] if side == "right" else tokens[len(tokens) - kept :]


def _find_prompt(pooling: PoolingInterface, name: str | None) -> str:
    prompts = STANDARD_PROMPTS | pooling.prompts
    if name is not None and name not in prompts:
        raise BadRequestError("prompt_name", f"this model has no prompt {name[:64]!r}: use {' or '.join(prompts)}")
    return prompts.get(name or pooling.default_prompt or "", "")


def _tokenizer_of(model: ServedModel, pooling: PoolingInterface) -> Tokenizer:
    """Lower-casing is a step of the normalizer, which leaves special tokens such as [SEP] as they are."""
    prompts, definition = model.prompts, model.tokenizer_files.definition
    usual = prompts.tokenizer
    if pooling.lower_case and prompts not in _lower_casing:
        own = build_like(definition, usual, definition)
        own.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([own.normalizer] if own.normalizer else [])])
        _lower_casing[prompts] = own
    return _lower_casing.get(prompts, usual)
