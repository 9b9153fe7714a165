"""Runs a request: its texts are tokenized while the engine works on the earlier ones."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable

from cypris.embeddings.request import PoolingRequest, check_request
from cypris.embeddings.tokenizing import PoolingPrompt, Tokenizing
from cypris.engine_client import EngineClient
from cypris.errors import ApiError
from cypris.offload import offload
from cypris.replicas.flight import Party
from cypris.served_model import ServedModel
from cypris_proto.engine_messages import Output, TokenRequest
from cypris_proto.sampling import Sampling

# A request has only so much at the engine: enough for the steps under way and the next, and so little that another
# client's prompts, which queue behind it, wait for a few steps and not for the whole batch.
OPEN_STEPS = 6
MOST_OPEN = 1024
MOST_READY_TOKENS = 2**20  # Tokenized, and not yet submitted.

NO_SAMPLING = Sampling()


class PoolingRun(Party):
    """It has a prompt for each text or pair. An embedding model takes a pair's texts apart, the queries first."""

    def __init__(self, engine: EngineClient, model: ServedModel, request: PoolingRequest) -> None:
        super().__init__(model)
        self.request, self.pooling = request, check_request(request, model)
        self._engine, texts, queries = engine, request.texts, request.queries
        if queries and self.pooling.task == "embed":
            self.first_text = len(queries.items)
            self._parts = [Tokenizing(model, request, queries), Tokenizing(model, request, texts)]
        else:
            self.first_text = 0
            self._parts = [Tokenizing(model, request, texts, queries)]
        self.vectors = [b""] * (self.first_text + len(texts.items))  # By prompt, in float32.
        self.done = self.truncated = self.prompt_tokens = self.cached_tokens = 0
        self._ready: deque[tuple[int, PoolingPrompt]] = deque()
        self._open: dict[int, tuple[int, PoolingPrompt]] = {}  # By request id.
        self._ready_tokens = self._open_tokens = 0
        self._on_result: Callable[[int, PoolingPrompt, Output], None] | None = None
        self._moved, self._has_room = asyncio.Event(), asyncio.Event()
        self._error: BaseException | None = None

    async def run(self, on_result: Callable[[int, PoolingPrompt, Output], None] | None = None) -> None:
        """Fills `vectors`. An error, or cancelling this, frees all its prompts."""
        self._on_result = on_result
        tokenizing = asyncio.create_task(self._tokenize())
        try:
            while self.done < len(self.vectors):
                await self._moved.wait()
                self._moved.clear()
                if self._error:
                    raise self._error
                self._submit()
        finally:
            tokenizing.cancel()
            self._engine.abort(list(self._open), "abort")

    def receive(self, output: Output) -> None:
        if not output.finish:
            return
        index, prompt = self._open.pop(output.id)
        if output.vector is None:
            self.fail(ApiError(400 if output.refused else 500, output.error or "the model gave no vector"))
            return
        self.vectors[index] = output.vector
        self.done += 1
        self.cached_tokens += output.cached_tokens
        self._open_tokens -= len(prompt.tokens)
        if self._on_result:
            self._on_result(index, prompt, output)
        self._moved.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._moved.set()

    async def _tokenize(self) -> None:
        indexes = itertools.count()
        try:
            for batch in itertools.chain(*(part.batches() for part in self._parts)):
                while self._ready_tokens >= MOST_READY_TOKENS:
                    self._has_room.clear()
                    await self._has_room.wait()
                for prompt in await offload(*batch):
                    self._ready.append((next(indexes), prompt))
                    self._ready_tokens += len(prompt.tokens)
                    self.truncated += prompt.is_cut
                self._moved.set()
                await asyncio.sleep(0)  # A small batch is tokenized on the loop, and many may follow it.
        except Exception as error:
            self.fail(error)

    def _submit(self) -> None:
        model = self.model
        while self._ready and len(self._open) < MOST_OPEN and self._open_tokens < OPEN_STEPS * model.longest_span:
            _, prompt = self._open[request_id := self._engine.new_id()] = self._ready.popleft()
            length = len(prompt.tokens)
            self._ready_tokens -= length
            self._open_tokens += length
            self.prompt_tokens += length
            spec = TokenRequest(request_id, prompt.tokens, length, 0, NO_SAMPLING, pool=prompt.pool)
            spec.cache_salt = self.request.cache_salt
            if self.pooling.is_encoder:
                spec.whole_spans = [(0, length)]
            self._engine.submit(self, spec)
            self._has_room.set()
