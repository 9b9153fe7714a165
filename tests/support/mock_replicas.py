"""Frontends in this process, and engines that can be killed, silenced and restarted, over real sockets.

Their model is a hash of all that a real one's token depends on, so any slip in a resubmission changes the text.
"""

import asyncio
import contextlib
import inspect
import itertools
import secrets
import zlib
from dataclasses import dataclass

import msgspec
import pytest
import zmq.asyncio
from msgspec.structs import replace

from cypris.engine_client import EngineClient
from cypris.replicas import connection, decrees, fleet, records
from cypris_engine.frontends.keyed import KeyedGenerations
from cypris_engine.frontends.stored import StoredResponses
from cypris_proto import engine_messages as messages
from cypris_proto.adapters import Adapter, AdapterDescription, AdapterSource
from cypris_proto.description import Abilities
from cypris_proto.launch import Endpoint
from cypris_proto.pooling import PoolingInterface
from cypris_proto.sampling import TokenScore
from cypris_proto.zmq_link import remove_temporary_folder, temporary_endpoint
from tests.support.scripted_engine import Frontend, byte_text, encode

TEXT = byte_text()
LETTERS, (POISON,) = encode(TEXT, "abcdefgh"), encode(TEXT, "!")
ABILITIES = Abilities(True, PoolingInterface("embed", 2, False, True))
WELCOME = messages.Welcome(["m"], "m", TEXT, 2**15, 5, 0, takes_adapters=True, abilities=ABILITIES, fingerprint="m")
TICK_SECONDS, SCORES_PER_STEP = 0.01, 3

_numbers = itertools.count(1)  # Adapters' ids and decrees' stamps.


async def until(condition):
    async with asyncio.timeout(30):
        while not (value := condition()):
            await asyncio.sleep(0.002)
    return value


@dataclass
class Running:
    spec: messages.TokenRequest
    salt: str
    mu: float | None
    trial_end: int
    scored: int = 1

    def step(self, cached_tokens):
        spec, output = self.spec, messages.Output(self.spec.id, [], cached_tokens)
        if spec.sampling.prompt_logprobs is not None and self.scored < spec.prompt_len:
            places = range(self.scored, min(self.scored + SCORES_PER_STEP, spec.prompt_len))
            output.prompt_scores, self.scored = [TokenScore(-place / 8, [], [], 1) for place in places], places.stop
            return output
        draw = zlib.crc32(repr((spec.tokens, self.salt, self.mu, spec.sampling.seed)).encode())
        if spec.pool:
            return replace(output, finish="stop", vector=b"\0\0\x80?" + (draw % 2**23 + 2**30).to_bytes(4, "little"))
        position = len(spec.tokens) - spec.prompt_len
        bans = [ban.tokens for ban in spec.sampling.bans if ban.start <= position < ban.end and not ban.after]
        ranked = [each for each in (LETTERS * 2)[draw % 8 :][:8] if not any(each in ban for ban in bans)]
        spec.tokens.append(ranked[0])
        output.tokens, output.finish = ranked[:1], "length" if position + 1 == spec.max_tokens else None
        if (top := spec.sampling.logprobs) is not None:
            logprobs = [-(draw % 97) / 97 - rank for rank in range(len(ranked))]
            output.scores = [TokenScore(logprobs[0], ranked[:top], logprobs[:top], 1)]
        if self.mu is not None:
            self.mu += draw % 5
            output.mirostat_mus = [self.mu]
        return output


class Engine:
    """It does not fence off what crosses `Restarting`, as a real one does: that is failed, or even run."""

    def __init__(self, context, name, endpoint):
        self.name, self.endpoint, self.welcome = name, endpoint, WELCOME
        self._context, self._router, self._tasks = context, None, []
        self.status, self.unreadable = messages.Status(), set()
        self.is_mute = self.is_held = self.is_busy = False  # It says nothing, takes no steps, or makes no changes.
        self.submitted, self.tallies, self.changes, self.aborts, self.crashes = [], [], [], [], 0

    def start(self):
        self.life, self.has_model, self.running, self._tried = secrets.token_hex(4), True, {}, None
        self.adapters, self.decrees, self._submits, self._marks = {}, {}, {}, []
        self._stored, self._notes = StoredResponses(), KeyedGenerations()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.sndhwm = 0
        self._router.bind(self.endpoint.address)
        self._tasks = [asyncio.create_task(work) for work in (self._listen(), self._work(), self._beat())]

    @property
    def is_up(self):
        return self._router is not None

    def kill(self):
        for task in self._tasks:
            assert not task.done(), task.exception()
            task.cancel()
        self._router.close(linger=100)
        self._router, self.running = None, {}

    def stop(self):
        self.tell(messages.Goodbye("the engine has stopped"))
        self.kill()

    def lose_workers(self, news=None):
        self.has_model, self.running, self._tried = False, {}, None
        self.tell(news or messages.Restarting("the worker was killed"))

    def regain_workers(self):
        self.has_model = True
        self.adapters = {name: replace(each, id=next(_numbers)) for name, each in self.adapters.items()}
        self.tell(self._welcome())

    def tell(self, message, peer=None):
        for each in [peer] if peer else self._submits:
            self._router.send_multipart([each, msgspec.msgpack.encode(message)])

    def _welcome(self):
        return replace(self.welcome, adapters=list(self.adapters.values()), decrees=list(self.decrees.values()))

    async def _beat(self):
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if not self.is_mute:
                running = min(len(self.running), self.welcome.rows)
                status = replace(self.status, running=running, waiting=len(self.running) - running, marks=self._marks)
                for peer, submits in self._submits.items():
                    self.tell(replace(status, submits=submits), peer)
                self._marks = []

    async def _work(self):
        while True:
            await asyncio.sleep(0.0005 if self.running else 0.002)
            if self.running and not (self.is_mute or self.is_held):
                self.step()

    def step(self):
        suspects = [key for key, each in self.running.items() if len(each.spec.tokens) < each.trial_end]
        if suspects and suspects[0] != self._tried:
            self._tried = peer, attempt = suspects[0]
            self.tell(messages.OnTrial(attempt), peer)
        batch = suspects[:1] or list(self.running)
        if any(POISON in self.running[key].spec.tokens for key in batch):
            self.crashes += 1
            self.lose_workers()
            asyncio.get_running_loop().call_later(0.02, lambda: self.is_up and self.regain_workers())
            return
        for peer, attempt in batch:
            request = self.running[peer, attempt]
            output = request.step(cached_tokens=min(request.trial_end, 2**10))
            if output.finish:
                del self.running[peer, attempt]
            self.tell(messages.Outputs([output]), peer)

    async def _listen(self):
        while True:
            peer, data = await self._router.recv_multipart()
            await until(lambda: not self.is_mute)
            if (answer := self._handle(peer, msgspec.msgpack.decode(data, type=messages.ToEngine))) is not None:
                self.tell(messages.Reply(answer) if isinstance(answer, bytes) else answer, peer)

    def _handle(self, peer, message):
        if peer not in self._submits and not isinstance(message, messages.Hello):
            return None
        match message:
            case messages.Hello():
                self._submits[peer] = 0
                self.tell(messages.Identity(self.name, self.life), peer)
                return self._welcome() if self.has_model else messages.Restarting("the worker was killed")
            case messages.Submit(spec):
                return self._take(peer, spec)
            case messages.Abort(ids, reason):
                self.aborts += [reason for each in ids if self.running.pop((peer, each), None)]
            case messages.Admin(number) if self.is_busy:
                return messages.AdminDone(number, "it is busy", "busy")
            case messages.Admin(number, change):
                self.changes.append(change)
                return messages.AdminDone(number, self._change(change))
            case messages.Asked() | messages.Ended():
                self.tallies.append(message)
            case messages.KeyNote():
                self._notes.post(peer, message, 0)
            case messages.KeyAbort(key) if found := self._notes.find(key, 0):
                self.tell(messages.Interrupt(found.note.id), found.frontend)
            case messages.KeyQuery(key):
                return found.note.text if (found := self._notes.find(key, 0)) else b""
            case messages.StorePut():
                return b"1" * self._stored.put(message)
            case messages.StoreQuery(key, part):
                return self._stored.read(key, part)
            case messages.StoreDelete(key):
                return b"1" * self._stored.delete(key)
            case messages.MetricsQuery():
                return self.page()
        return None

    def page(self):
        head = "# HELP taken_total Requests.\n# TYPE taken_total counter\n"
        taken = f'taken_total{{model="a {{b}}"}} {len(self.submitted)}\n'
        return f"{head}{taken}# HELP up Always 1.\n# TYPE up gauge\nup 1\n".encode()

    def _take(self, peer, spec):
        self._submits[peer] += 1
        self._marks += spec.marks
        self.submitted.append(replace(spec, tokens=spec.tokens.copy()))
        digests = {0: ""} | {each.id: each.description.digest for each in self.adapters.values()}
        fits = spec.prompt_len + spec.max_tokens <= self.welcome.max_model_len
        if not (self.has_model and fits and spec.adapter in digests):
            return messages.Outputs([messages.Output(spec.id, [], finish="error", error="it cannot run here")])
        mu = spec.sampling.mirostat and spec.sampling.mirostat.mu
        self.running[peer, spec.id] = Running(spec, digests[spec.adapter], mu, len(spec.tokens) + spec.trial)
        return None

    def _change(self, change):
        match change:
            case messages.LoadAdapter(source):
                return self._follow(messages.Decree(next(_numbers), source.kind, source.name, source.path))
            case messages.UnloadAdapter(kind, name):
                return self._follow(messages.Decree(next(_numbers), kind, name, None))
            case messages.Adopt(decree):
                own = self.decrees.get(decree.name)
                return None if own and own.stamp >= decree.stamp else self._follow(decree)
            case messages.UnloadModel():
                self.adapters, self.decrees = {}, {}
                self.lose_workers(messages.NoModel("the model was unloaded"))
            case messages.LoadModel(model) if model.model in self.unreadable:
                return "no such model"
            case messages.LoadModel(model):
                self.welcome = replace(WELCOME, model_names=[model.model], fingerprint=model.model)
                self.regain_workers()
        return None

    def _follow(self, decree):
        if decree.path in self.unreadable:
            return "no such folder"
        if decree.path:
            source = AdapterSource(decree.kind, decree.name, decree.path)
            self.adapters[decree.name] = Adapter(next(_numbers), source, AdapterDescription(decree.path, 0))
            self.tell(messages.AdapterAdded(self.adapters[decree.name]))
        elif gone := self.adapters.pop(decree.name, None):
            self.tell(messages.AdapterRemoved(gone.id))
        self.decrees[decree.name] = decree
        self.tell(messages.Decreed(decree))
        return None


class Cluster:
    def __init__(self, count, stack, patch):
        self._stack, self.patch, self._frontends = stack, patch, []
        folder, self.context = temporary_endpoint(), zmq.asyncio.Context()
        self.engines = [Engine(self.context, str(each), Endpoint(f"{folder.address}{each}")) for each in range(count)]
        stack.callback(remove_temporary_folder, folder)
        stack.callback(self.context.destroy, linger=0)
        stack.callback(lambda: [engine.kill() for engine in self.engines if engine.is_up])

    def start(self, **changes):
        for engine in self.engines:
            engine.welcome = replace(engine.welcome, **changes)
            engine.start()
        return self.engines

    async def frontend(self, endpoints=None, recovery_seconds=60, serving=None):
        """Returns when it is served by so many engines, or by all that are up."""
        client = EngineClient(endpoints or [each.endpoint for each in self.engines], (), recovery_seconds)
        self._stack.push_async_callback(_end, client, asyncio.create_task(client.run()))
        self._frontends.append(rig := Frontend(client, None, None))
        await until(
            lambda: client.serving_engines == (sum(e.is_up for e in self.engines) if serving is None else serving)
        )
        return rig

    async def assert_all_is_over(self):
        for rig in self._frontends:
            client = rig.client
            assert not (client._dispatcher.open or client._dispatcher.stranded or client._notes.open)
            assert not any(each.shift and each.shift.flights for each in client._fleet.replicas)


async def _end(client, task):
    assert not task.done(), task.exception()
    client.drop("the test is over")
    task.cancel()
    await asyncio.wait([task])
    client.close()


def with_engines(count):
    """Decorates a test that is a coroutine, and whose first argument is a `Cluster`. Its clocks run fast."""

    def decorate(test):
        async def main(patch, fixtures):
            async with asyncio.timeout(120), contextlib.AsyncExitStack() as stack:
                await test(cluster := Cluster(count, stack, patch), **fixtures)
                await cluster.assert_all_is_over()

        def run(**fixtures):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(fleet, "SILENT_TICKS", 25)
                for module, name in (
                    *((fleet, name) for name in ("TICK_SECONDS", "RETRY_SECONDS", "LOOK_UP_SECONDS")),
                    (connection, "LAST_WORDS_SECONDS"),
                    (decrees, "BUSY_SECONDS"),
                    (records, "RETRY_SECONDS"),
                ):
                    patch.setattr(module, name, TICK_SECONDS)
                asyncio.run(main(patch, fixtures))

        run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return run

    return decorate


async def complete(rig, prompt="Hi", **fields):
    status, reply = await rig.call("/v1/completions", {"prompt": prompt, "seed": 1, "max_tokens": 12} | fields)
    return reply["choices"][0]["text"] if status == 200 else (status, reply["error"]["message"])


async def begun(rig, engines, *prompt, **fields):
    """The call's task, and the engine that holds its request."""
    before = [len(engine.submitted) for engine in engines]
    call = asyncio.create_task(complete(rig, *prompt, **fields))
    (engine,) = await until(lambda: [e for e, count in zip(engines, before, strict=True) if len(e.submitted) > count])
    return call, engine


async def load(rig, name, path, kind="lora"):
    return (await rig.client.administer(messages.LoadAdapter(AdapterSource(kind, name, path), replace=True))).fault
