"""Clients that repeat a mix of requests, and hold every reply to that of an undisturbed run."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.server import eventually

LONG = {"max_tokens": 400, "ignore_eos": True}
GREEDY, SEEDED = LONG | {"temperature": 0}, LONG | {"temperature": 1, "seed": 7}
# Each has some state of its own to carry over a crash.
CASES = {
    "greedy": GREEDY,
    "chat": GREEDY | {"chat": True},
    "scored prompt": GREEDY | {"echo": True, "logprobs": 1},
    "penalties": GREEDY | {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "dry_multiplier": 0.8},
    "choices": SEEDED | {"n": 3, "top_p": 0.9},
    "mirostat": SEEDED | {"mirostat_mode": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.2},
    "grammar": {"temperature": 0, "max_tokens": 400, "guided_regex": r"(\d{3}-[a-f]{4};){40}"},
    "banned phrases": GREEDY | {"banned_strings": ["a a", "b a"]},
    "beams": {"use_beam_search": True, "best_of": 3, "max_tokens": 60, "ignore_eos": True, "stream": False},
    "unstreamed": SEEDED | {"stream": False},
}


def ask(server, name, on_chunk=lambda: None):
    """Each choice's text, finish and scored tokens, and the counts of tokens."""
    fields = {"stream": True} | CASES[name]
    if fields["stream"]:
        fields["stream_options"] = {"include_usage": True}
    reply = (server.chat if fields.pop("chat", False) else server.complete)(f"A prompt for {name}.", **fields)
    seen = {}
    for chunk in reply if fields["stream"] else [reply]:
        on_chunk()
        for choice in chunk.choices:
            text, scored, _ = seen.get(choice.index, ("", [], None))
            more = choice.text if hasattr(choice, "text") else choice.delta.content or ""
            tokens = choice.logprobs.tokens if choice.logprobs else []
            seen[choice.index] = text + more, scored + tokens, choice.finish_reason
    return seen, chunk.usage.prompt_tokens, chunk.usage.completion_tokens


class Load:
    """A client for each case. Leaving lets their requests end, and raises the first fault that any has met."""

    def __init__(self, server, expected, seed=0):
        self.random = random.Random(seed)
        self.refusals = 0  # Of new requests, while no engine served.
        self.spans = []  # When each reply that was right began and ended.
        self._server, self._expected, self._chunks = server, expected, 0
        self._over, self._pool = threading.Event(), ThreadPoolExecutor(len(CASES))

    def __enter__(self):
        self._clients = [self._pool.submit(self._repeat, name) for name in CASES]
        return self

    def __exit__(self, kind, *_):
        self._over.set()
        self._pool.shutdown(wait=not kind)
        for client in () if kind else self._clients:
            client.result()

    def go_on_a_while(self):
        """Until a seeded number of further chunks have come. Returns the time."""
        goal = self._chunks + self.random.randrange(400, 1200)
        eventually(lambda: self._chunks >= goal or any(client.done() for client in self._clients), 120)
        return time.monotonic()

    def spanning(self, start, end):
        return sum(began < start and end < ended for began, ended in self.spans)

    def _repeat(self, name):
        while not self._over.is_set():
            began = time.monotonic()
            try:
                reply = ask(self._server, name, self._count)
            except openai.InternalServerError as error:
                assert error.status_code == 503 and error.response.headers["retry-after"]
                self.refusals += 1
                time.sleep(0.2)
                continue
            assert reply == self._expected[name], name
            self.spans.append((began, time.monotonic()))

    def _count(self):
        self._chunks += 1
