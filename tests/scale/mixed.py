"""Requests of many kinds, each of which checks its own reply. Some clients leave before they have one."""

import asyncio
import json
import random

from cypris_workers.random_checkpoint.tokenizer import make_tokens
from tests.scale.client import Connection, events_of
from tests.scale.planted.hollow_worker import FIRST_WORD, output_of
from tests.scale.rig import VOCAB

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PIECES = [token.replace("Ġ", " ") for token in make_tokens(VOCAB)]
CONTEXT, ENDLESS = 1024, 600


def text_after(prompt, count):
    return "".join(PIECES[token] for token in output_of(prompt, count))


def streamed_text(body):
    assert body.endswith(b"data: [DONE]\n\n"), body[-300:]
    return "".join(choice["text"] for event in events_of(body) for choice in event["choices"])


async def meet_every_word(port):
    """A frontend remembers the bytes of each token that it has met."""
    async with Connection(port) as connection:
        for first in range(0, VOCAB, 500):
            scored = {"prompt": [*range(first, first + 500)], "max_tokens": 1, "echo": True, "logprobs": 0}
            await connection.post(COMPLETIONS, scored)
            assert connection.status == 200


class Client:
    def __init__(self, port, seed):
        self._port, self._random = port, random.Random(seed)

    async def run(self, count):
        kinds = self._random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
        async with Connection(self._port) as self._kept:
            for kind in kinds:
                await kind(self)

    async def completion(self):
        prompt, count, stream = self._prompt(), self._random.randint(1, 6), self._either()
        body = await self._ask(COMPLETIONS, prompt=prompt, max_tokens=count, stream=stream)
        assert (streamed_text(body) if stream else json.loads(body)["choices"][0]["text"]) == text_after(prompt, count)

    async def chat(self):
        stream, extra = self._either(), {"cache_salt": self._name(), "seed": self._random.getrandbits(32)}
        body = await self._ask(CHAT, messages=self._messages(), max_tokens=3, stream=stream, **extra)
        assert body.count(b'"finish_reason":"length"') == 1

    async def choices(self):
        body = await self._ask(
            COMPLETIONS, prompt=[self._words(), self._words()], n=2, max_tokens=2, stream=self._either()
        )
        assert body.count(b'"finish_reason":"length"') == 4

    async def stop_string(self):
        whole = text_after(prompt := self._prompt(), 4)
        body = await self._ask(COMPLETIONS, prompt=prompt, max_tokens=ENDLESS, stop=[whole[-7:], "?"], stream=True)
        assert streamed_text(body) == whole[: whole.index(whole[-7:])], (whole, body)

    async def logprobs(self):
        body = await self._ask(CHAT, messages=self._messages(), max_tokens=2, logprobs=True, top_logprobs=3)
        assert [len(each["top_logprobs"]) for each in json.loads(body)["choices"][0]["logprobs"]["content"]] == [3, 3]

    async def refused(self):
        wrong = [{"temperature": -1}, {"prompt": [VOCAB]}, {"model": self._name()}, {"prompt": [5] * (CONTEXT + 1)}]
        body = self._random.choice([b'{"prompt": [', *({"prompt": "a"} | each for each in wrong)])
        await self._kept.post(COMPLETIONS, body)
        assert self._kept.status in (400, 404)

    async def kobold(self):
        body = await self._ask("/api/v1/generate", prompt=self._words(), max_length=3, genkey=self._name())
        assert len(json.loads(body)["results"][0]["text"].split()) == 3

    async def kobold_abort(self):
        async with Connection(self._port) as story:
            story.send(
                "/api/extra/generate/stream", {"prompt": "a", "max_length": ENDLESS, "genkey": (key := self._name())}
            )
            await story.begun()
            await self._ask("/api/extra/generate/check", genkey=key)
            await self._ask("/api/extra/abort", genkey=key)
            await story.reply()

    async def leaves_within_its_body(self):
        async with Connection(self._port) as brief:
            brief.send(CHAT, {"messages": self._messages()}, withheld=5)

    async def leaves_early(self):
        """While it is read, waits in the queue, or computes its prompt."""
        async with Connection(self._port) as brief:
            body = {"prompt": self._prompt(300), "max_tokens": ENDLESS, "n": 2, "stream": self._either()}
            brief.send(COMPLETIONS, body)
            await asyncio.sleep(self._random.choice([0, 0.005, 0.02, 0.05]))

    async def leaves_its_stream(self):
        async with Connection(self._port) as brief:
            brief.send(CHAT, {"messages": self._messages(), "max_tokens": ENDLESS, "stream": True})
            while len(brief.pieces) < 2 and not brief.is_complete:
                await asyncio.sleep(0.005)
            if self._either():
                brief.reset()

    async def _ask(self, path, **body):
        reply = await self._kept.post(path, body)
        assert self._kept.status == 200, reply
        return reply

    def _prompt(self, longest=40):
        """Many begin alike."""
        own = self._random.choices(range(FIRST_WORD, VOCAB), k=self._random.randint(1, longest))
        return [*range(self._random.choice([0, 34])), *own]

    def _messages(self):
        return [{"role": "user", "content": self._words()}]

    def _words(self):
        """Of a few, since the tokenizer keeps thousands for each thread, and would take long to reach that bound."""
        return "".join(self._random.choices(PIECES[FIRST_WORD : FIRST_WORD + 30], k=4))

    def _name(self):
        return self._random.randbytes(8).hex()

    def _either(self):
        return self._random.random() < 0.5


WEIGHTS = {
    Client.completion: 42,
    Client.chat: 15,
    Client.choices: 4,
    Client.stop_string: 5,
    Client.logprobs: 4,
    Client.refused: 10,
    Client.kobold: 8,
    Client.kobold_abort: 0.5,
    Client.leaves_within_its_body: 3,
    Client.leaves_early: 4,
    Client.leaves_its_stream: 4,
}
