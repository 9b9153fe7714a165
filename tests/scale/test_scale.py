"""The real supervisor, frontend and core under many streams and many requests, with a worker that has no model."""

import asyncio
import contextlib
from collections import Counter

import pytest
import uvloop

from cypris_engine.frontends.keyed import MOST_NOTES, Posted
from tests.scale.client import Connection, events_of
from tests.scale.mixed import COMPLETIONS, CONTEXT, Client, meet_every_word, streamed_text, text_after
from tests.scale.rig import hollow_server
from tests.support.server import assert_all_is_freed

pytestmark = pytest.mark.cluster
STREAMS, STREAM_TOKENS = 2000, 60
CLIENTS, REQUESTS, WARM_UP = 50, 50_000, 3000
BLOCKS_PER_NOTE = 12


def assert_idle(server):
    assert_all_is_freed(server)
    assert "Traceback" not in server.log


def test_two_thousand_streams_advance_together():
    prompts = [[number, 5, 6] for number in range(STREAMS)]

    async def stream_all(server):
        async with contextlib.AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(Connection(server.port)) for _ in prompts]
            server.pace(1)  # None ends before the last has begun.
            for stream, prompt in zip(streams, prompts, strict=True):
                stream.send(COMPLETIONS, {"prompt": prompt, "max_tokens": STREAM_TOKENS, "stream": True})
            while min(len(stream.pieces) for stream in streams) < 2 and not streams[0].is_complete:
                await asyncio.sleep(0.1)
            assert not any(stream.is_complete for stream in streams)
            assert server.metric("num_requests_running") == STREAMS
            server.pace(0)
            return [await stream.reply() for stream in streams]

    with hollow_server(max_num_seqs=STREAMS, num_gpu_blocks_override=4 * STREAMS, block_size=16) as server:
        bodies = uvloop.run(stream_all(server))
        assert list(map(streamed_text, bodies)) == [text_after(prompt, STREAM_TOKENS) for prompt in prompts]
        assert {events_of(body)[-1]["choices"][0]["finish_reason"] for body in bodies} == {"length"}
        assert server.metric("generation_tokens_total") == STREAMS * STREAM_TOKENS
        assert_idle(server)


class Holdings:
    def __init__(self, process):
        """The core keeps its last Kobold generations for a while, so their blocks are left out."""
        census = process.census()
        self.kinds, self.malloced = Counter(census["kinds"]), census["malloced"]
        self.blocks = census["blocks"] - BLOCKS_PER_NOTE * self.kinds[Posted.__name__]
        self.resident, self.files = process.resident_bytes(), process.open_files()
        assert self.kinds[Posted.__name__] <= MOST_NOTES

    def assert_as(self, earlier):
        """One block for every 20 requests is too many, and so are 21 bytes for each."""
        assert self.blocks - earlier.blocks < REQUESTS / 20, (self.kinds - earlier.kinds).most_common(10)
        assert self.malloced - earlier.malloced < 2**20
        assert self.resident - earlier.resident < 2**23  # What is freed is not always given back.
        assert self.files - earlier.files < 16  # A template's process starts when it is first needed.


@pytest.mark.timeout(1800)  # On a busy machine it takes many times its usual minute or two.
def test_fifty_thousand_mixed_requests_leave_nothing_behind():
    async def send(count):
        await asyncio.gather(*(Client(server.port, f"{count} {each}").run(count // CLIENTS) for each in range(CLIENTS)))

    def holdings_after(count):
        uvloop.run(send(count))
        assert_idle(server)
        return Holdings(server.frontend), Holdings(server.core)

    # Few rows and pages, so that requests also wait, and are preempted.
    with hollow_server(max_num_seqs=32, num_gpu_blocks_override=64, block_size=16, max_model_len=CONTEXT) as server:
        server.pace(0.002)
        uvloop.run(meet_every_word(server.port))
        for earlier, later in zip(holdings_after(WARM_UP), holdings_after(REQUESTS), strict=True):
            later.assert_as(earlier)
        assert server.metric("num_preemptions_total")
        assert server.metric("request_success_total", finished_reason="abort") > REQUESTS / 20
