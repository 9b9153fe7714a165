"""A frontend's connection to the engine. When it breaks, open requests fail and it is made again."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from cypris.catalog import Catalog
from cypris.errors import ApiError, EngineDownError, NoModelError
from cypris.images.addresses import AllowedHosts
from cypris.images.loader import ImageLoader
from cypris.served_model import ServedModel
from cypris_proto import engine_messages as messages
from cypris_proto.launch import Endpoint
from cypris_proto.zmq_link import connect_dealer

RETRY_SECONDS = 1.0
LAST_WORDS_SECONDS = 0.05
REPLY_SECONDS = 10.0

log = logging.getLogger(__name__)


class Receiver(Protocol):
    def receive(self, output: messages.Output) -> None: ...

    def fail(self, error: ApiError) -> None: ...


class EngineClient:
    def __init__(
        self, endpoints: Sequence[Endpoint], media_domains: Iterable[str] = (), recovery_seconds: float = 600
    ) -> None:
        self.welcomed = asyncio.Event()  # Set by the first connection, with or without a model.
        self._endpoint, self._allowed_hosts = endpoints[0], AllowedHosts(media_domains)
        self._context = zmq.asyncio.Context()
        self._encode = msgspec.msgpack.Encoder().encode
        self._dealer: zmq.asyncio.Socket | None = None
        self._catalog: Catalog | None = None
        self._outage = "the engine has not answered yet"  # Why either of the two is missing.
        self._images: ImageLoader | None = None  # It comes and goes with the catalog, if the model sees.
        self._ids = itertools.count()
        self._receivers: dict[int, Receiver] = {}
        self._replies: deque[asyncio.Future[bytes]] = deque()
        self._changes: dict[int, asyncio.Future[messages.AdminDone]] = {}
        self._interrupts: dict[int, Callable[[], None]] = {}

    def require_engine(self) -> None:
        if self._dealer is None:
            raise EngineDownError(self._outage)

    def require_catalog(self) -> Catalog:
        """Raises while the engine is away, or has no model."""
        self.require_engine()
        if (catalog := self._catalog) is None:
            raise NoModelError(self._outage)
        return catalog

    def require_model(self) -> ServedModel:
        """The base model."""
        return self.require_catalog().base

    def require_ready(self) -> None:
        """Raises unless some engine serves the model and makes progress."""
        self.require_model()

    def require_room(self) -> None:
        """For a client's new request, before any of its reply is sent. Raises if all engines' queues are full."""
        self.require_model()

    def images(self, model: ServedModel) -> ImageLoader:
        self._require_loaded(model)
        assert self._images
        return self._images

    @property
    def sees_images(self) -> bool:
        return self._images is not None

    def new_id(self) -> int:
        return next(self._ids)

    def submit(self, model: ServedModel, requests: list[messages.TokenRequest], receiver: Receiver) -> None:
        self._require_loaded(model)
        for request in requests:
            self._receivers[request.id] = receiver
            self._send(messages.Submit(request))

    def abort(self, ids: list[int], reason: Literal["abort", "stop"]) -> None:
        if running := [request_id for request_id in ids if self._receivers.pop(request_id, None)]:
            self._send(messages.Abort(running, reason))

    def report(self, tally: messages.Tally) -> None:
        self._send(tally)

    def post_note(self, note: messages.KeyNote, interrupt: Callable[[], None]) -> None:
        """Until a note says that the generation has finished, an abort of its key calls `interrupt`."""
        self._interrupts[note.id] = interrupt
        if note.finished:
            del self._interrupts[note.id]
        self._send(note)

    def abort_key(self, key: bytes) -> None:
        self.require_engine()
        self._send(messages.KeyAbort(key))

    async def read_note(self, key: bytes) -> bytes:
        return await self.ask(messages.KeyQuery(key))

    async def metrics(self) -> bytes:
        return await self.ask(messages.MetricsQuery())

    async def ask(self, query: messages.Query) -> bytes:
        self.require_engine()
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._replies.append(reply)
        self._send(query)
        try:
            return await asyncio.wait_for(reply, REPLY_SECONDS)
        except TimeoutError:
            raise EngineDownError(f"the engine did not answer in {REPLY_SECONDS:.0f} s") from None

    async def administer(self, change: messages.Change) -> messages.AdminDone:
        """Waits as long as it takes, unless the engine goes away. By then this frontend serves what it changed."""
        self.require_engine()
        self._changes[change_id := self.new_id()] = asyncio.get_running_loop().create_future()
        self._send(messages.Admin(change_id, change))
        try:
            return await self._changes[change_id]
        finally:
            del self._changes[change_id]

    def drop(self, reason: str) -> None:
        """Fail all that is open, and refuse more until the next connection."""
        self._drop_model(reason)
        self._dealer = None
        answers: list[asyncio.Future[Any]] = [*self._replies, *self._changes.values()]
        for waiting in answers:
            if not waiting.done():
                waiting.set_exception(EngineDownError(reason))
        self._replies.clear()

    def close(self) -> None:
        """After `run` has ended."""
        self._context.destroy(linger=0)

    async def run(self) -> None:
        while True:
            # A new socket each time, so that nothing queued for one engine reaches its successor.
            with self._context.socket(zmq.DEALER) as dealer, dealer.get_monitor_socket() as monitor:
                connect_dealer(dealer, self._endpoint)
                tasks = [asyncio.create_task(self._converse(dealer)), asyncio.create_task(self._watch(monitor))]
                try:
                    reason = await next(asyncio.as_completed(tasks))
                    if reason != self._outage and not self._endpoint.temporary:  # Else the supervisor says it.
                        log.warning("No engine at %s: %s. Trying again.", self._endpoint.address, reason)
                    self.drop(reason)
                finally:
                    for task in tasks:
                        task.cancel()
                    dealer.disable_monitor()
            await asyncio.sleep(RETRY_SECONDS)

    async def _converse(self, dealer: zmq.asyncio.Socket) -> str:
        decode = msgspec.msgpack.Decoder(messages.ToFrontend).decode
        await dealer.send(self._encode(messages.Hello(messages.PROTOCOL_VERSION)))
        while True:
            match message := decode(await dealer.recv()):
                case messages.Outputs(outputs):
                    for output in outputs:
                        if receiver := (self._receivers.pop if output.finish else self._receivers.get)(output.id, None):
                            receiver.receive(output)
                case messages.Reply(content):
                    if self._replies and not (reply := self._replies.popleft()).done():
                        reply.set_result(content)
                case messages.Interrupt(note_id):
                    if interrupt := self._interrupts.get(note_id):
                        interrupt()
                case messages.AdminDone() as done:
                    if (waiting := self._changes.get(done.id)) and not waiting.done():
                        waiting.set_result(done)
                case messages.AdapterAdded(adapter) if self._catalog:
                    self._catalog.add(adapter)
                case messages.AdapterRemoved(adapter_id) if self._catalog:
                    self._catalog.remove(adapter_id)
                case messages.Welcome():
                    await self._meet(dealer, message)
                case messages.NoModel(reason):
                    self._drop_model(reason)
                    self._dealer = dealer
                    self.welcomed.set()
                case messages.Echo():
                    await dealer.send(self._encode(message))
                case messages.Goodbye(reason):
                    return reason

    async def _meet(self, dealer: zmq.asyncio.Socket, welcome: messages.Welcome) -> None:
        if self._catalog:
            self._drop_model("the model is being replaced")
        self._catalog = await asyncio.to_thread(Catalog, welcome)
        if interface := welcome.abilities.images:
            self._images = ImageLoader(interface, self._allowed_hosts, self._send_encoded)
        if self.welcomed.is_set():
            self._catalog.base.prompts.template.prepare()
            log.info(f"Serving {welcome.model_names[0]}." if self._dealer else "The engine is back.")
        self._dealer, self._outage = dealer, ""
        self.welcomed.set()

    def _require_loaded(self, model: ServedModel) -> None:
        if model.load is not self.require_model().load:
            raise EngineDownError("the model was loaded anew while the request was under way")

    def _drop_model(self, reason: str) -> None:
        receivers = set(self._receivers.values())
        self.abort(list(self._receivers), "abort")
        if self._catalog:
            self._catalog.close()
        if self._images:
            self._images.close(reason)
        self._outage, self._catalog, self._images = reason, None, None
        for receiver in receivers:
            receiver.fail(EngineDownError(reason))

    async def _watch(self, monitor: zmq.asyncio.Socket) -> str:
        shook_hands = False
        while (event := parse_monitor_message(await monitor.recv_multipart())["event"]) != zmq.EVENT_DISCONNECTED:
            shook_hands |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        await asyncio.sleep(LAST_WORDS_SECONDS)  # A Goodbye, which says why, may still be unread.
        return "the engine has stopped" if shook_hands else "the engine refused the connection; check --engine-key"

    def _send(self, message: messages.ToEngine) -> None:
        if self._dealer is not None:
            self._dealer.send(self._encode(message), zmq.NOBLOCK)

    def _send_encoded(self, message: bytes) -> None:
        if self._dealer is not None:
            self._dealer.send(message, zmq.NOBLOCK, copy=False)
