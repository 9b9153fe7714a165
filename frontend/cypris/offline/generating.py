"""One call of `LLM` that generates. All its prompts are checked, and then all run. Images are read in their turn."""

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
from cypris.images.deferring import NeedsImages
from cypris.offline.adapters import Adapters, Wish
from cypris.offline.engine import EngineError, LocalEngine
from cypris.offline.feed import Job, LateJob, feed
from cypris.offline.outputs import RequestOutput, request_output
from cypris.offline.progress import Progress
from cypris.offline.prompts import Read, Ready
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


class Completer:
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
        self, name: str, given: Any, read: Reader, adapter: Adapter | None, body: CompletionBody, detokenize: bool
    ) -> _Order:
        """Only the tokens are kept, since lowered settings can be large."""
        catalog = self._engine.catalog
        try:
            require_generation(model := catalog.under(adapter))
            outcome = read(catalog.with_text_of(adapter), given, body)
            # Of a prompt that waits for its images, only the settings can be checked now.
            ready = Ready(Prompt([0]), None, body) if isinstance(outcome, NeedsImages) else outcome
            check_size(request := ready.request(model), model.max_model_len)
        except ApiError as error:
            raise ValueError(f"{name}: {str(error).removeprefix('prompt: ')}") from None
        if isinstance(outcome, NeedsImages):
            seed = model.seed_for(body.own_seed)
            outcome = outcome.then(lambda ready: ready._replace(body=replace(ready.body, seed=seed)))
        else:
            outcome = outcome._replace(prompt=request.prompts[0])  # What truncation has left.
        return _Order(name, outcome, request.sequences, adapter, detokenize)

    def _jobs(self, orders: list[_Order], answers: dict[int, Answer]) -> Iterator[Job | LateJob]:
        for index, order in enumerate(orders):
            keep = functools.partial(answers.__setitem__, index)
            make = functools.partial(self._job, order, str(next(self._ids)), keep)
            if isinstance(order.read, NeedsImages):
                yield LateJob(self._engine.client, order.read.then(make), order.sequences, order.fail)
            else:
                yield make(order.read)

    def _job(self, order: _Order, request_id: str, keep: Callable[[Answer], None], ready: Ready) -> Job:
        model = self._engine.catalog.under(order.adapter)
        generation, vocabulary = Generation(self._engine.client, model, ready.request(model)), model.prompts.vocabulary

        def finish(deltas: list[Delta]) -> None:
            result = request_output(request_id, ready.text, generation, deltas, vocabulary)
            if not order.detokenize:
                for output in result.outputs:
                    output.text = output.content = ""
            keep(Answer(result, vocabulary))

        return Job(generation, finish, order.fail)
