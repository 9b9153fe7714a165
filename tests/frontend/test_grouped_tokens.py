"""With speculation an output has many tokens. No reply may show how they were grouped."""

import asyncio
import json
import re

from cypris_proto.config import MOST_DRAFTS
from cypris_proto.engine_messages import Welcome
from tests.support.chats import ASK, TOOLS
from tests.support.scripted import written_call
from tests.support.scripted_engine import FAULT, byte_text, encode, frontend

TEXT = byte_text()
STORY = encode(TEXT, "Grüße, 世界! The END is near.</s>")
THOUGHTFUL = encode(TEXT, f"<think>END?</think>Soon. END {written_call('weather', city='Zürich')}</s>")
FAILING = [*encode(TEXT, "The END is"), FAULT]

COMPLETE = {"prompt": "Hi", "max_tokens": 99, "logprobs": 2, "seed": 1}
CHAT = {"messages": ASK, "logprobs": True, "top_logprobs": 2, "seed": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
MESSAGES = {"messages": ASK, "max_tokens": 200, "thinking": {"type": "adaptive"}}
# Path, body, script, and something that the whole reply has.
CASES = [
    ("/v1/completions", COMPLETE, STORY, '"text": "Grüße, 世界! The END is near."'),
    ("/v1/completions", COMPLETE | {"stop": "END"}, STORY, '"completion_tokens": 24'),
    ("/v1/completions", COMPLETE | {"stop": ["世", "e"], "min_tokens": 8}, STORY, '"text": "Grüße, "'),
    ("/v1/completions", COMPLETE | {"stop": "D i", "include_stop_str_in_output": True}, STORY, 'END i"'),
    ("/v1/completions", COMPLETE | {"max_tokens": 11}, STORY, '"text": "Grüße, \ufffd"'),
    ("/v1/completions", COMPLETE | {"stop_token_ids": encode(TEXT, "!")}, STORY, '"text": "Grüße, 世界"'),
    ("/v1/completions", COMPLETE | {"banned_strings": ["END"], "stop": "is"}, STORY, 'The EN_ "'),
    ("/v1/completions", COMPLETE | {"banned_strings": ["END"], "stop": "Th"}, STORY, '世界! "'),
    ("/v1/completions", COMPLETE | {"best_of": 3, "stop": "END"}, STORY, '"completion_tokens": 24'),
    ("/v1/completions", COMPLETE | {"use_beam_search": True, "n": 2, "stop": "ß"}, STORY, '"text": "Grü"'),
    ("/v1/completions", COMPLETE | {"stop": "END"}, FAILING, '"text": "The "'),
    ("/v1/completions", COMPLETE, FAILING, "the model failed"),
    ("/v1/completions", COMPLETE | {"banned_strings": ["END"], "stop": "_"}, FAILING, '"text": "The EN"'),
    ("/v1/chat/completions", CHAT | {"tools": TOOLS}, THOUGHTFUL, '"finish_reason": "tool_calls"'),
    ("/v1/chat/completions", CHAT | {"stop": "END"}, THOUGHTFUL, '"content": "Soon. "'),
    ("/v1/messages", MESSAGES | {"stop_sequences": ["END"]}, THOUGHTFUL, '"output_tokens": 28'),
    ("/v1/responses", {"input": "Hi", "stop": "END", "store": False}, THOUGHTFUL, '"output_tokens": 28'),
    ("/api/v1/generate", {"prompt": "Hi", "stop_sequence": ["END"]}, STORY, 'The "'),
]


def without_names(reply):
    """Ids and times differ each time."""
    text = reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False)
    return re.sub(r'"(\w*id|\w+_at|created)": ?[^,}]+', "", text)


def test_replies_and_streams_are_those_of_one_token_at_a_time():
    async def play(rig, path, body):
        replies = []
        for rig.per_output in (1, 2, 5, 1 + MOST_DRAFTS):
            replies.append(without_names((await rig.call(path, body))[1]))
        assert replies == replies[:1] * 4, body
        return replies[0]

    async def run():
        async with frontend(Welcome(["m"], "m", TEXT, 2000, 5, 0)) as rig:
            (rig.instead,) = encode(TEXT, "_")
            for path, body, rig.script, expected in CASES:
                assert expected in await play(rig, path, body), body
                if "best_of" not in body:
                    streamed = path.replace("/api/v1/generate", "/api/extra/generate/stream")
                    assert "data: " in await play(rig, streamed, body | STREAM), body

    asyncio.run(run())


def test_running_usage_counts_no_reasoning_ahead_of_its_chunk():
    async def run():
        async with frontend(Welcome(["m"], "m", TEXT, 2000, 5, 0)) as rig:
            rig.script, rig.per_output = THOUGHTFUL, len(THOUGHTFUL)
            return [(await rig.call("/v1/chat/completions", CHAT | {"n": 2} | more))[1] for more in (STREAM, {})]

    stream, whole = asyncio.run(run())
    counts = list(map(int, re.findall(r'"reasoning_tokens":(\d+)', stream)))
    assert counts[:8] == [0] * 7 + [len("<think>")]
    assert counts[-1] == whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * 19
