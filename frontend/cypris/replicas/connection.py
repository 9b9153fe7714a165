"""One connection to one engine, from its `Hello` to its end."""

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, cast

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from cypris.errors import EngineDownError
from cypris.replicas.dealer import Dealer
from cypris_proto import engine_messages as messages
from cypris_proto.launch import Endpoint
from cypris_proto.zmq_link import connect_dealer

LAST_WORDS_SECONDS = 0.05
REPLY_SECONDS = 10.0

Listener = Callable[[messages.ToFrontend], Awaitable[None]]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(messages.ToFrontend).decode


class Parting(NamedTuple):
    reason: str
    is_deliberate: bool


class Connection:
    """Each has a socket of its own, so that nothing queued for one engine reaches its successor."""

    def __init__(self) -> None:
        self._dealer: Dealer | None = None
        self._replies: deque[asyncio.Future[bytes]] = deque()
        self._changes: dict[int, asyncio.Future[messages.AdminDone]] = {}
        self._ids = itertools.count()
        self._quiet_ticks, self._is_busy, self._end = 0, False, messages.STOPPED

    async def run(self, context: zmq.asyncio.Context, endpoint: Endpoint, listener: Listener) -> Parting:
        """The listener gets all that is no answer, and nothing is read until it returns."""
        socket: zmq.Socket[bytes] = context.socket(zmq.DEALER, zmq.Socket)  # type: ignore[arg-type, assignment]
        with socket, cast(zmq.asyncio.Socket, socket.get_monitor_socket()) as monitor, Dealer(socket) as dealer:
            connect_dealer(socket, endpoint)
            self._dealer = dealer
            tasks = list(map(asyncio.create_task, (self._read(dealer, listener), self._watch(dealer, monitor))))
            try:
                parting = await next(asyncio.as_completed(tasks))
                self.close(parting.reason)
                return parting
            finally:
                self._dealer = None
                for task in tasks:
                    task.cancel()
                socket.disable_monitor()

    def tick(self) -> int:
        """The ticks since its last message. Seconds would also count the time that this process was held up."""
        self._quiet_ticks = 0 if self._is_busy else self._quiet_ticks + 1
        return self._quiet_ticks

    def send(self, message: messages.ToEngine) -> None:
        if self._dealer is not None:
            self._dealer.send(_encode(message))

    def send_encoded(self, message: bytes) -> None:
        if self._dealer is not None:
            self._dealer.send(message, copy=False)

    async def ask(self, query: messages.Query, seconds: float = REPLY_SECONDS) -> bytes:
        self._replies.append(reply := self._new_future())
        self.send(query)
        try:
            return bytes(await asyncio.wait_for(reply, seconds))
        except TimeoutError:
            raise EngineDownError(f"the engine did not answer in {seconds:.0f} s") from None

    async def administer(self, change: messages.Change) -> messages.AdminDone:
        """Waits as long as it takes, unless the engine goes away."""
        self._changes[change_id := next(self._ids)] = self._new_future()
        self.send(messages.Admin(change_id, change))
        try:
            return await self._changes[change_id]
        finally:
            del self._changes[change_id]

    def close(self, reason: str) -> None:
        """Fails all that waits for an answer, and sends no more."""
        self._dealer, self._end = None, reason
        answers: list[asyncio.Future[Any]] = [*self._replies, *self._changes.values()]
        for waiting in answers:
            if not waiting.done():
                waiting.set_exception(EngineDownError(reason))
        self._replies.clear()

    def _new_future(self) -> asyncio.Future[Any]:
        if self._dealer is None:
            raise EngineDownError(self._end)
        return asyncio.get_running_loop().create_future()

    async def _read(self, dealer: Dealer, listener: Listener) -> Parting:
        self.send(messages.Hello(messages.PROTOCOL_VERSION))
        while True:
            self._is_busy = False
            message = _decode(await dealer.receive())
            self._quiet_ticks, self._is_busy = 0, True
            match message:
                case messages.Reply(content):
                    if self._replies and not (reply := self._replies.popleft()).done():
                        reply.set_result(content)
                case messages.AdminDone():
                    if (waiting := self._changes.get(message.id)) and not waiting.done():
                        waiting.set_result(message)
                case messages.Echo():
                    self.send(message)
                case messages.Goodbye(reason):
                    return Parting(reason, is_deliberate=True)
                case _:
                    await listener(message)

    async def _watch(self, dealer: Dealer, monitor: zmq.asyncio.Socket) -> Parting:
        shook_hands = False
        while (event := parse_monitor_message(await monitor.recv_multipart())["event"]) != zmq.EVENT_DISCONNECTED:
            shook_hands |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        await asyncio.sleep(LAST_WORDS_SECONDS)  # Tokens, or a Goodbye, may still be unread.
        while self._is_busy or dealer.poll():
            await asyncio.sleep(LAST_WORDS_SECONDS)
        reason = messages.STOPPED if shook_hands else "the engine refused the connection; check --engine-key"
        return Parting(reason, is_deliberate=False)
