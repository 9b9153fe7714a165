"""Plays workloads against a server and prints one JSON line for each."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import shlex
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import aiohttp

from cypris.bench.workloads import (
    INTERRUPTION,
    LIVE_STREAMS,
    LONG_PROMPT,
    RETURNING,
    RETURNING_CHATS,
    SHORT_PROMPT,
    WORKLOADS,
    Body,
    Workload,
    scripts,
)
from cypris_proto.errors import StartupError

START_SECONDS = 900
REQUEST_SECONDS = 300
USERS_PER_PROCESS = 64  # One client process cannot read a fast server's streams alone.


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None

    def session(self, seconds: float = REQUEST_SECONDS) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # llama-server hangs up after a stream.
            headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(seconds),
        )


@dataclass(frozen=True)
class Timing:
    sent: float
    first: float
    last: float
    tokens: int
    longest_gap: float  # Between two chunks.


def run(target: Target, names: list[str], command: str | None, adapters: int = 0) -> None:
    with _launched(command, target) if command else contextlib.nullcontext():
        with _explained(target):
            models = _choose(json.loads(asyncio.run(_get(target, "/v1/models")))["data"], adapters)
        for name in names:
            if name == INTERRUPTION:
                with _explained(target):
                    figures = asyncio.run(_interrupt(target, models))
            elif name == RETURNING:
                chats = scripts(RETURNING_CHATS, models, name)
                figures = {f"{turn}_ttft_ms": _measure(target, chats)["ttft_ms"] for turn in ("first", "returning")}
            else:
                workload = WORKLOADS[name]
                _measure(target, scripts(replace(workload, requests_each=1, output=(8, 8)), models, f"warm {name}"))
                figures = _measure(target, scripts(workload, models, workload.twin or name))
            print(json.dumps({"workload": name, **figures}), flush=True)


def _choose(listed: list[Body], adapters: int) -> list[str]:
    """The base model, or so many of its adapters."""
    if not adapters:
        return [listed[0]["id"]]
    if len(names := [model["id"] for model in listed if model.get("parent")]) < adapters:
        raise StartupError(f"--adapters is {adapters}, and /v1/models lists {len(names)}")
    return names[:adapters]


async def _interrupt(target: Target, models: list[str]) -> dict[str, float]:
    async with target.session() as session:

        async def play(workload: Workload, delay: float) -> list[Timing]:
            users = scripts(workload, models, f"{INTERRUPTION} {delay}")
            await asyncio.sleep(delay)
            return await asyncio.gather(*(_send(session, target, body) for (body,) in users))

        live, (long,), (short,) = await asyncio.gather(
            play(LIVE_STREAMS, 0), play(LONG_PROMPT, 0.2), play(SHORT_PROMPT, 0.22)
        )
    return {
        "longest_gap_ms": round(1e3 * max(timing.longest_gap for timing in live), 1),
        "long_ttft_ms": round(1e3 * (long.first - long.sent), 1),
        "short_ttft_ms": round(1e3 * (short.first - short.sent), 1),
    }


def _measure(target: Target, users: list[list[Body]]) -> dict[str, float]:
    shares = [(target, users[first : first + USERS_PER_PROCESS]) for first in range(0, len(users), USERS_PER_PROCESS)]
    with multiprocessing.Pool(len(shares)) as pool:
        timings = [timing for share in pool.starmap(_client, shares) for timing in share]
    seconds = max(t.last for t in timings) - min(t.sent for t in timings)
    return {
        "output_tok_s": round(sum(t.tokens for t in timings) / seconds, 1),
        "ttft_ms": round(1e3 * statistics.median(t.first - t.sent for t in timings), 1),
        "tpot_ms": round(1e3 * statistics.median((t.last - t.first) / (t.tokens - 1) for t in timings), 3),
    }


def _client(target: Target, users: list[list[Body]]) -> list[Timing]:
    async def play() -> list[Timing]:
        async with target.session() as session:

            async def user(requests: list[Body]) -> list[Timing]:
                return [await _send(session, target, body) for body in requests]

            return [timing for timings in await asyncio.gather(*map(user, users)) for timing in timings]

    with _explained(target):
        return asyncio.run(play())


async def _send(session: aiohttp.ClientSession, target: Target, body: Body) -> Timing:
    sent, arrivals, tokens = time.monotonic(), [], 0
    async with session.post(f"{target.url}/v1/completions", json=body) as response:
        await _require_success(response)
        async for line in response.content:
            if b'"text"' in line:
                arrivals.append(time.monotonic())
            if b'"completion_tokens"' in line:
                tokens = json.loads(line.removeprefix(b"data:"))["usage"]["completion_tokens"]
    if tokens != body["max_tokens"]:
        raise StartupError(f"asked for {body['max_tokens']} tokens and got {tokens}: is the context long enough?")
    longest_gap = max((later - earlier for earlier, later in pairwise(arrivals)), default=0.0)
    return Timing(sent, arrivals[0], time.monotonic(), tokens, longest_gap)


async def _get(target: Target, path: str) -> bytes:
    async with target.session(seconds=5) as session, session.get(target.url + path) as response:
        await _require_success(response)
        return await response.read()


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise StartupError(f"{response.url} answered {response.status}: {(await response.text())[:500]}")


@contextlib.contextmanager
def _explained(target: Target) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"no answer from {target.url}: {str(error) or 'it timed out'}") from None


def _is_healthy(target: Target) -> bool:
    with contextlib.suppress(StartupError), _explained(target):
        asyncio.run(_get(target, "/health"))
        return True
    return False


@contextlib.contextmanager
def _launched(command: str, target: Target) -> Iterator[None]:
    if _is_healthy(target):
        raise StartupError(f"a server already answers at {target.url}, so --launch would time the wrong one")
    started = time.monotonic()
    try:
        server = subprocess.Popen(shlex.split(command), stdout=sys.stderr, start_new_session=True)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot run {command!r}: {error}") from None
    try:
        while not _is_healthy(target):
            if server.poll() is not None or time.monotonic() - started > START_SECONDS:
                raise StartupError(f"the server did not come up at {target.url}")
            time.sleep(0.2)
        print(json.dumps({"ready_s": round(time.monotonic() - started, 1)}), flush=True)
        yield
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
