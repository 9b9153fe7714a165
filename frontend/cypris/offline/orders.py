"""One call of `LLM`: all its prompts are checked, and then all are run. Images are read as their turn comes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from cypris.bodies.lowering import require_generation
from cypris.errors import ApiError, BadRequestError
from cypris.generation import Delta, Generation
from cypris.generation.request import check_size
from cypris.images.loader import Waiting
from cypris.offline.adapters import Adapters, Wish
from cypris.offline.engine import EngineError, LocalEngine
from cypris.offline.feed import Job, LateJob, feed
from cypris.offline.outputs import RequestOutput, request_output
from cypris.offline.progress import Progress
from cypris.offline.prompts import Read, Ready
from cypris.openai.requests import completion_request
from cypris.openai.schema import CompletionBody
from cypris.served_model import ServedModel
from cypris.text.prompt import Prompt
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
    read: Read
    sequences: int
    adapter: Adapter | None
    detokenize: bool

    def fail(self, error: ApiError) -> NoReturn:
        raise (ValueError if isinstance(error, BadRequestError) else EngineError)(f"{self.name}: {error}")


class Orders:
    def __init__(self, engine: LocalEngine) -> None:
        self._engine, self.adapters, self._ids = engine, Adapters(engine), itertools.count()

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
        with self.adapters.held(wishes) as adapters:
            with Progress(len(inputs), f"{noun}s read", shown=shown, only_if_slow=True) as progress:
                for given, adapter, own in zip(inputs, adapters, settings(adapters), strict=True):
                    orders.append(self._order(f"{noun} {len(orders)}", given, read, adapter, *own))
                    progress.done += 1
                    progress.draw()
            with Progress(len(orders), f"{noun}s", shown=shown) as progress:
                self._engine.run(feed(self._jobs(orders, answers), self._engine.rows, progress), progress.draw)
        return [answers[index] for index in range(len(orders))]

    def model(self, wish: Wish | None) -> ServedModel:
        with self.adapters.held([wish]) as (adapter,):
            return self._engine.catalog.under(adapter)

    def _order(
        self, name: str, given: Any, read: Reader, adapter: Adapter | None, body: CompletionBody, has_text: bool
    ) -> _Order:
        """Only the tokens are kept, since lowered settings can be large."""
        catalog = self._engine.catalog
        try:
            require_generation(model := catalog.under(adapter))
            outcome = read(catalog.with_text_of(adapter), given, body)
            # Of a prompt that waits for its images, only the settings can be checked now.
            ready = Ready(None, body, None, Prompt([0])) if isinstance(outcome, Waiting) else outcome
            request = completion_request(ready.body, model, ready.layout, ready.built)
            check_size(request, model.max_model_len)
        except ApiError as error:
            raise ValueError(f"{name}: {str(error).removeprefix('prompt: ')}") from None
        if isinstance(outcome, Waiting):
            seed = model.seed_for(body.own_seed)
            outcome = outcome.then(lambda ready: ready._replace(body=replace(ready.body, seed=seed)))
        else:
            outcome = outcome._replace(built=request.prompts[0])
        return _Order(name, outcome, request.sequences, adapter, has_text)

    def _jobs(self, orders: list[_Order], answers: dict[int, Answer]) -> Iterator[Job | LateJob]:
        for index, order in enumerate(orders):
            make = functools.partial(
                self._job, order, str(next(self._ids)), functools.partial(answers.__setitem__, index)
            )
            if isinstance(order.read, Waiting):
                yield LateJob(self._engine.client, order.read.then(make), order.sequences, order.fail)
            else:
                yield make(order.read)

    def _job(self, order: _Order, request_id: str, keep: Callable[[Answer], None], ready: Ready) -> Job:
        model = self._engine.catalog.under(order.adapter)
        request = completion_request(ready.body, model, ready.layout, ready.built)
        generation, vocabulary = Generation(self._engine.client, model, request), model.prompts.vocabulary

        def finish(deltas: list[Delta]) -> None:
            result = request_output(request_id, ready.text, generation, deltas, vocabulary)
            for output in [] if order.detokenize else result.outputs:
                output.text = output.content = ""
            keep(Answer(result, vocabulary))

        return Job(generation, finish, order.fail)
