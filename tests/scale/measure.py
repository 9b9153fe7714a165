"""Prints the ceilings of one frontend and one core, and the cost of open streams: python -m tests.scale.measure

Figures "per CPU-second" count only the process in question, so they hold even where it has no core to itself.
"""

import argparse
import asyncio
import contextlib
import gc
import os
import time
from dataclasses import dataclass

import uvloop

from tests.scale.client import Connection
from tests.scale.engine_load import OUTPUT_TOKENS, PROMPT_TOKENS, EngineLoad
from tests.scale.rig import hollow_server

CHAT = "/v1/chat/completions"
QUESTION = "Tell me how the tides work, and why there are two of them in a day rather than one. " * 5
CLIENTS, OPEN_STREAMS, SLOW_STEP = 256, 2000, 0.25


@dataclass
class Spent:
    seconds: float = 0
    cpu: float = 0

    def rates(self, count, unit):
        wall, own = f"{count / self.seconds:>9,.0f} {unit}/s", f"{count / self.cpu:>9,.0f} per CPU-second"
        return f"{wall:<21}{own}  {self.cpu / self.seconds:>4.0%} busy"


@contextlib.contextmanager
def spending(process):
    spent, began, cpu = Spent(), time.monotonic(), process.cpu_seconds()
    yield spent
    spent.seconds, spent.cpu = time.monotonic() - began, max(process.cpu_seconds() - cpu, 0.01)


def chat(number, tokens, stream):
    return {"messages": [{"role": "user", "content": f"{number}. {QUESTION}"}], "max_tokens": tokens, "stream": stream}


async def chats(server, seconds, tokens, stream):
    """Each client asks again until the time is over. Returns the frontend's cost, the requests, and their writes."""
    deadline, requests, writes = time.monotonic() + seconds, 0, 0

    async def client(number):
        nonlocal requests, writes
        async with Connection(server.port) as connection:
            while not connection.status or time.monotonic() < deadline:
                body = await connection.post(CHAT, chat(f"{number}.{requests}", tokens, stream))
                assert connection.status == 200 and b'"length"' in body, body[-500:]
                requests, writes = requests + 1, writes + len(connection.pieces)

    with spending(server.frontend) as spent:
        await asyncio.gather(*map(client, range(CLIENTS)))
    return spent, requests, writes


async def measure_frontend(server, seconds):
    print(f"One frontend: {CLIENTS} clients, chats with a question of {len(QUESTION.split())} words")
    await chats(server, 0, 4, stream=True)
    cases = [("streamed, keeping up", await step_seconds_at_the_limit(server), True)]
    for title, step_seconds, stream in [*cases, ("streamed, falling behind", 0, True), ("unstreamed", 0, False)]:
        server.pace(step_seconds)
        spent, requests, writes = await chats(server, seconds, OUTPUT_TOKENS, stream)
        joined = f"  {requests * OUTPUT_TOKENS / writes:.1f} tokens a write" if stream else ""
        print(f"  {title:<28}{spent.rates(requests * OUTPUT_TOKENS, 'tokens')}{joined}")
    for title, stream in (("one token, streamed", True), ("one token, unstreamed", False)):
        spent, requests, _ = await chats(server, seconds, 1, stream)
        print(f"  {title:<28}{spent.rates(requests, 'requests')}")


async def step_seconds_at_the_limit(server):
    """A frontend that falls behind joins a stream's events in one write, which costs less than a write for each."""
    server.pace(0.02)
    spent, _, writes = await chats(server, 0, OUTPUT_TOKENS // 2, stream=True)
    return CLIENTS * spent.cpu / writes


def measure_core(server, seconds):
    print(f"One core: prompts of {PROMPT_TOKENS} tokens, outputs of about {OUTPUT_TOKENS}; output tokens are counted")
    server.pace(0)
    with contextlib.closing(EngineLoad(server.engine_address)) as load:
        for running in (32, 256, 1024):
            load.keep_running(running, seconds / 4)
            with spending(server.core) as spent:
                tokens, steps = load.keep_running(running, seconds)
            each = f"{1000 * spent.cpu / steps:.2f} ms of CPU a step of {tokens / steps:.0f}"
            print(f"  {f'{running} running':<28}{spent.rates(tokens, 'tokens')}  {each}")


async def measure_open_streams(server, seconds):
    """It comes first, since a process keeps memory that it has once needed."""
    print(f"{OPEN_STREAMS:,} open streams, each with {1 / SLOW_STEP:g} tokens/s")
    processes = {"frontend": server.frontend, "core": server.core}
    async with contextlib.AsyncExitStack() as stack:
        await (await stack.enter_async_context(Connection(server.port))).post(CHAT, chat(0, 1, stream=True))
        before = {name: process.resident_bytes() for name, process in processes.items()}
        server.pace(SLOW_STEP)
        streams = [await stack.enter_async_context(Connection(server.port)) for _ in range(OPEN_STREAMS)]
        for number, stream in enumerate(streams):
            stream.send(CHAT, chat(number, 1000, stream=True))
        while min(len(stream.pieces) for stream in streams) < 3:
            assert all(stream.status in (None, 200) for stream in streams)
            await asyncio.sleep(SLOW_STEP)
        with spending(server.frontend) as frontend, spending(server.core) as core:
            await asyncio.sleep(seconds)
        for (name, process), spent in zip(processes.items(), (frontend, core), strict=True):
            now, busy = process.resident_bytes(), spent.cpu / spent.seconds
            each = f"{(now - before[name]) / OPEN_STREAMS / 2**10:.1f} KiB a stream"
            print(f"  {name:<10}{before[name] >> 20} MiB idle, {now >> 20} MiB now: {each}  {busy:.0%} busy")
    server.pace(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", nargs="?", help="A folder with a tokenizer.json. Default: made-up words.")
    parser.add_argument("--seconds", type=float, default=3, help="Of each measurement. Default: 3.")
    parser.add_argument("--only", choices=["streams", "frontend", "core"])
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} CPUs, with the tokenizer of {arguments.tokenizer or 'made-up words'}")
    with hollow_server(arguments.tokenizer, max_num_seqs=2048, num_gpu_blocks_override=2**17, block_size=16) as server:
        gc.freeze()
        if arguments.only in (None, "streams"):
            uvloop.run(measure_open_streams(server, arguments.seconds))
        if arguments.only in (None, "frontend"):
            uvloop.run(measure_frontend(server, arguments.seconds))
        if arguments.only in (None, "core"):
            measure_core(server, arguments.seconds)


if __name__ == "__main__":
    main()
