"""An engine process that belongs to this program, and the thread whose event loop talks to it.

The program's own threads only wait, so its signal handlers, and any event loop that it runs, are left alone.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from cypris.engine_client import Change, EngineClient
from cypris.errors import EngineDownError
from cypris_proto.config import EngineConfig, LogConfig, ModelConfig, ParallelConfig
from cypris_proto.engine_messages import STOPPED, AdminDone
from cypris_proto.launch import EngineLaunch
from cypris_proto.process import STOP_SECONDS, Child, stop_children
from cypris_proto.zmq_link import remove_temporary_folder, temporary_endpoint

Result = TypeVar("Result")

TICK_SECONDS = 0.1
RECOVERY_SECONDS = 10**6  # The wait ends by itself, when the core gives up or dies.

_children: weakref.WeakSet[Child] = weakref.WeakSet()


class EngineError(RuntimeError):
    """The engine could not start, has stopped, or failed on a prompt. The message has the cause."""


class LocalEngine:
    def __init__(
        self,
        logs: LogConfig,
        model: ModelConfig,
        engine: EngineConfig,
        parallel: ParallelConfig,
        media_domains: tuple[str, ...] = (),
        most_restarts: int = 0,
    ) -> None:
        """Returns when the model is ready. Workers that die are started again, but the core is not."""
        self.rows, self.most_adapters = engine.max_num_seqs, engine.adapters.max_cpu_loras
        self._owner, self._endpoint = os.getpid(), temporary_endpoint()
        self.client = EngineClient([self._endpoint], media_domains, RECOVERY_SECONDS)
        self._loop, self._closing = asyncio.SelectorEventLoop(), asyncio.Event()
        self._end: concurrent.futures.Future[str] = concurrent.futures.Future()  # Its cause, once all is cleaned up.
        launch = EngineLaunch(logs, model, engine, parallel, self._endpoint, most_restarts=most_restarts)
        self._child = Child("engine", "cypris_engine", launch)
        _children.add(self._child)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.client.close)
        self._cleanup.callback(remove_temporary_folder, self._endpoint)
        self._cleanup.callback(stop_children, [self._child])
        self._thread = threading.Thread(target=self._live, name="cypris", daemon=True)
        self._thread.start()
        try:
            self.run(self._meet())
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, Result], tick: Callable[[], None] = lambda: None) -> Result:
        """Do the work on the engine's thread, calling `tick` on this one meanwhile. Any exception cancels it."""
        with contextlib.suppress(EngineDownError, concurrent.futures.CancelledError):
            if task := self._submit(work):
                try:
                    both: list[concurrent.futures.Future[Any]] = [task, self._end]
                    while not concurrent.futures.wait(both, TICK_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
                        tick()
                    if task.done():
                        return task.result()
                finally:
                    task.cancel()
        if not concurrent.futures.wait([self._end], 2 * STOP_SECONDS).done:  # The link ends before the process does.
            self.close()
        raise EngineError(self._end.result())

    def administer(self, change: Change) -> AdminDone:
        return self.run(self._once_served(change))

    def require_alive(self) -> None:
        if os.getpid() != self._owner:
            raise EngineError("the engine belongs to the process that started it, and this is a fork of that one")
        if self._end.done():
            raise EngineError(self._end.result())

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # The garbage collector calls this on any thread.
            self._thread.join()

    def _submit(self, work: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result] | None:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:  # The loop has closed.
            work.close()
            return None

    async def _once_served(self, change: Change) -> AdminDone:
        while not self.client.serving_engines:  # Its workers are starting again.
            await asyncio.sleep(TICK_SECONDS)
        return await self.client.administer(change)

    async def _meet(self) -> None:
        await self.client.welcomed.wait()
        self.catalog = self.client.require_catalog()
        self._cleanup.callback(self.catalog.close)

    def _live(self) -> None:
        cause = "the engine was closed"
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                cause = runner.run(self._first_of_death_and_closing()) or cause
        except Exception as error:
            cause = f"the link to the engine failed: {type(error).__name__}: {error}"
        finally:
            self._cleanup.close()
            self._end.set_result(cause)

    async def _first_of_death_and_closing(self) -> str | None:
        death = asyncio.create_task(self._await_death())
        await asyncio.wait([death, asyncio.create_task(self._closing.wait())], return_when=asyncio.FIRST_COMPLETED)
        self.client.drop(STOPPED)  # While the link is still open.
        return death.result() if death.done() else None

    async def _await_death(self) -> str:
        while self._child.report is None and await self._listen():
            pass
        if self._child.report is not None:
            link, end = asyncio.create_task(self.client.run()), asyncio.create_task(self._listen_to_the_end())
            await next(asyncio.as_completed([link, end]))
        return self._child.last_words or self._child.obituary()

    async def _listen_to_the_end(self) -> None:
        while await self._listen():
            pass

    async def _listen(self) -> bool:
        readable = asyncio.Event()
        self._loop.add_reader(descriptor := self._child.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(descriptor)
        return self._child.listen()


def _disown_children() -> None:
    for child in _children:
        child.disown()


os.register_at_fork(after_in_child=_disown_children)
