"""`LLM.embed` and `LLM.score`: their settings, their results under vLLM's names, and one call of either."""

import itertools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from cypris.bodies.decoding import Body
from cypris.embeddings.request import Text
from cypris.embeddings.run import PoolingRun
from cypris.embeddings.schema import EmbeddingSettings, ScoreSettings
from cypris.embeddings.tokenizing import PoolingPrompt
from cypris.embeddings.vectors import Score, embedding, scores
from cypris.errors import ApiError, BadRequestError
from cypris.offline.engine import EngineError, LocalEngine
from cypris.offline.params import python_body
from cypris.offline.progress import Progress
from cypris_proto.engine_messages import Output

log = logging.getLogger(__name__)


@dataclass
class PoolingParams:
    """The fields of /v1/embeddings and /v1/score. Each is also a keyword of `embed` or `score`."""

    _: KW_ONLY
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    max_tokens_per_doc: int | None = None
    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str | None = None


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ScoringOutput:
    score: Score


@dataclass(slots=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    truncated: bool = False
    finished: bool = True


@dataclass(slots=True)
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]  # Where the two texts are embedded apart, the second's.
    num_cached_tokens: int = 0
    truncated: bool = False
    finished: bool = True


Params = PoolingParams | Sequence[PoolingParams] | None
Facts = tuple[list[int], int, bool]  # Of one prompt: its tokens, those that were cached, and whether it was cut.


@contextmanager
def _python_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise (ValueError if error.status == 400 else EngineError)(str(error)) from None


class Pooler:
    def __init__(self, engine: LocalEngine) -> None:
        self._engine, self._model, self._ids = engine, engine.catalog.base, map(str, itertools.count())

    @_python_errors()
    def embed(
        self, prompts: list[Any], params: Params, keywords: dict[str, Any], shown: bool
    ) -> list[EmbeddingRequestOutput]:
        request = _settings(params, keywords, EmbeddingSettings).embed("prompts", _texts("prompts", prompts))
        run, outputs = PoolingRun(self._engine.client, self._model, request), {}

        def convert(index: int) -> None:
            outputs[index] = EmbeddingOutput(embedding(run, index).tolist())

        facts = self._run(run, shown, convert)
        return [EmbeddingRequestOutput(next(self._ids), outputs[index], *own) for index, own in enumerate(facts)]

    @_python_errors()
    def score(
        self, sides: list[list[Any]], params: Params, keywords: dict[str, Any], shown: bool
    ) -> list[ScoringRequestOutput]:
        names = "queries", "documents"
        queries, texts = map(_texts, names, sides)
        request = _settings(params, keywords, ScoreSettings).score(self._model, names, queries, texts)
        facts = self._run(run := PoolingRun(self._engine.client, self._model, request), shown)
        return [
            ScoringRequestOutput(next(self._ids), ScoringOutput(score), *own)
            for score, own in zip(scores(run), facts[run.first_text :], strict=True)
        ]

    def _run(self, run: PoolingRun, shown: bool, convert: Callable[[int], None] = lambda _: None) -> list[Facts]:
        """`convert` gets the index of each vector as it comes, while the engine works on the next."""
        self._engine.require_alive()
        facts: dict[int, Facts] = {}

        def note(index: int, prompt: PoolingPrompt, output: Output) -> None:
            facts[index] = prompt.tokens, output.cached_tokens, prompt.is_cut
            convert(index)
            progress.done += 1

        with Progress(len(run.vectors), "prompts", shown=shown) as progress:
            self._engine.run(run.run(note), progress.draw)
        if run.truncated and not run.request.truncate:
            log.warning("%d of %d prompts were too long, and were cut: see `truncated`.", run.truncated, len(facts))
        return [facts[index] for index in range(len(facts))]


def _settings(params: Params, keywords: dict[str, Any], kind: type[Body]) -> Body:
    if isinstance(params, Sequence) and all(each == params[0] for each in params):
        params = params[0] if params else None
    if not isinstance(params, PoolingParams | None):
        raise TypeError("pooling_params must be one PoolingParams, which holds for all prompts of the call")
    fields = {name: value for name, value in (vars(params or PoolingParams()) | keywords).items() if value is not None}
    if strays := [name for name in fields if name not in kind.__struct_fields__]:
        raise TypeError(f"LLM.{'embed' if kind is EmbeddingSettings else 'score'} does not take {strays[0]!r}")
    return python_body(fields, kind)


def _texts(name: str, prompts: list[Any]) -> list[Text]:
    texts = []
    for index, given in enumerate(prompts):
        try:
            texts.append(_text(given))
        except (TypeError, UnicodeError):
            raise BadRequestError(f"{name}[{index}]", "it is neither valid text nor a list of token ids") from None
    return texts


def _text(given: Any) -> Text:
    if isinstance(given, Mapping):
        if any(value is not None for key, value in given.items() if key not in ("prompt", "prompt_token_ids")):
            raise TypeError
        given = given.get("prompt") if given.get("prompt_token_ids") is None else given["prompt_token_ids"]
    if isinstance(given, str):
        given.encode()  # The tokenizer takes no lone surrogate.
        return given
    if isinstance(given, bytes):
        raise TypeError
    return list(map(operator.index, given))
