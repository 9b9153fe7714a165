"""One call of `LLM`: all its prompts are checked, and then all are run."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from cypris.calls.tools import Layout
from cypris.errors import ApiError, BadRequestError
from cypris.generation import Delta, Generation
from cypris.generation.request import check_size
from cypris.offline.adapters import Adapters, Wish
from cypris.offline.engine import EngineError, LocalEngine
from cypris.offline.feed import Job, feed
from cypris.offline.outputs import RequestOutput, request_output
from cypris.offline.progress import Progress
from cypris.offline.prompts import Read
from cypris.openai.requests import completion_request
from cypris.openai.schema import CompletionBody
from cypris.served_model import ServedModel
from cypris.text.vocabulary import Vocabulary
from cypris_proto.adapters import Adapter

Reader = Callable[[ServedModel, Any, CompletionBody], Read]
Settings = tuple[CompletionBody, bool]  # And whether the output's text is wanted.


class Answer(NamedTuple):
    result: RequestOutput
    vocabulary: Vocabulary


@dataclass(frozen=True, slots=True)
class _Order:
    name: str  # For errors.
    prompt: str | None
    body: CompletionBody
    layout: Layout | None
    adapter: Adapter | None
    detokenize: bool


class Orders:
    def __init__(self, engine: LocalEngine) -> None:
        self._engine, self._adapters, self._ids = engine, Adapters(engine), itertools.count()

    def answer(
        self,
        noun: str,
        inputs: list[Any],
        read: Reader,
        settings: Callable[[list[Adapter | None]], Iterable[Settings]],
        wishes: list[Wish | None],
        shown: bool,
    ) -> list[Answer]:
        orders: list[_Order] = []
        answers: dict[int, Answer] = {}
        with self._adapters.held(wishes) as adapters:
            with Progress(len(inputs), f"{noun}s read", shown=shown, only_if_slow=True) as progress:
                for given, adapter, own in zip(inputs, adapters, settings(adapters), strict=True):
                    orders.append(self._order(f"{noun} {len(orders)}", given, read, adapter, *own))
                    progress.done += 1
                    progress.draw()
            with Progress(len(orders), f"{noun}s", shown=shown) as progress:
                self._engine.run(feed(self._jobs(orders, answers), self._engine.rows, progress), progress.draw)
        return [answers[index] for index in range(len(orders))]

    def model(self, wish: Wish | None) -> ServedModel:
        with self._adapters.held([wish]) as (adapter,):
            return self._engine.catalog.under(adapter)

    def _order(
        self, name: str, given: Any, read: Reader, adapter: Adapter | None, body: CompletionBody, has_text: bool
    ) -> _Order:
        """Only the tokens are kept, since lowered settings can be large."""
        catalog = self._engine.catalog
        try:
            text, body, layout = read(catalog.with_text_of(adapter), given, body)
            model = catalog.under(adapter)
            check_size(request := completion_request(body, model, layout), model.max_model_len)
        except ApiError as error:
            raise ValueError(f"{name}: {str(error).removeprefix('prompt: ')}") from None
        return _Order(name, text, replace(body, prompt=request.prompts[0]), layout, adapter, has_text)

    def _jobs(self, orders: list[_Order], answers: dict[int, Answer]) -> Iterator[Job]:
        for index, order in enumerate(orders):
            yield self._job(order, functools.partial(answers.__setitem__, index))

    def _job(self, order: _Order, keep: Callable[[Answer], None]) -> Job:
        model = self._engine.catalog.under(order.adapter)
        generation = Generation(self._engine.client, model, completion_request(order.body, model, order.layout))
        request_id, vocabulary = str(next(self._ids)), model.prompts.vocabulary

        def finish(deltas: list[Delta]) -> None:
            result = request_output(request_id, order.prompt, generation, deltas, vocabulary)
            for output in [] if order.detokenize else result.outputs:
                output.text = output.content = ""
            keep(Answer(result, vocabulary))

        def fail(error: ApiError) -> NoReturn:
            raise (ValueError if isinstance(error, BadRequestError) else EngineError)(f"{order.name}: {error}")

        return Job(generation, finish, fail)
