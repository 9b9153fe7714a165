"""Serves a setup with `cypris run`, on a card if there is one, and records what it does."""

import base64
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from tests.pairs.checkpoints import LETTERS, ids_of
from tests.pairs.reference import IMAGE, TEXT
from tests.pairs.table import GRAMMARS, IMAGES, LORA, RECOVERY, SPECULATION
from tests.support.server import START_SECONDS, Server

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = os.environ.get("PAIRS_DTYPE", "float16" if DEVICE == "cuda" else "float32")
FLAGS = ("--device", DEVICE, "--dtype", DTYPE, "--served-model-name", "base", "--kv-cache-memory", "16MiB")
FLAGS += ("--max-num-batched-tokens", 32, "--max-num-seqs", 4)
PUNCTUATION = '[",]'  # Favoured less than the letters, so that JSON is not filled with blanks.
WORKER = "cypris_workers"
TOKENS_BEFORE_THE_KILL = 8


@dataclass
class Reply:
    has_image: bool = False
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: list[dict[int, float]] = field(default_factory=list)  # For each token, its logprob and the five highest.
    prompt_tokens: int = 0
    finish_reason: str | None = None


@dataclass
class Run:
    first: Reply  # With every feature but recovery.
    neighbour: Reply  # At the same time, with no adapter, image or grammar.
    second: Reply  # As the first, but alone. The fields below are about this one.
    workers: list[int]  # Process ids, before it and after it.
    workers_after: list[int]
    tokens_at_the_kill: int | None
    drafted: float
    accepted: float
    log: str


def command(setup, folder):
    flags = [str(flag).format(folder=folder) for variant in setup.variants for flag in variant.flags]
    return "run", folder / "model", *FLAGS, *flags


def run(setup, folder):
    biases = dict.fromkeys(ids_of(LETTERS, folder), 100) | dict.fromkeys(ids_of(PUNCTUATION, folder), 50)
    plain = {"model": "base", "logit_bias": biases, "max_tokens": 160, "ignore_eos": True}
    full = plain | ({"model": "adapter"} if setup[LORA] else {})
    if grammar := setup[GRAMMARS]:
        full |= grammar.detail | {"max_tokens": 200, "ignore_eos": False}
    first, neighbour, second = Reply(IMAGES in setup.features), Reply(), Reply(IMAGES in setup.features)

    with ThreadPoolExecutor() as pool, Server(*command(setup, folder), OMP_NUM_THREADS="1") as server:
        list(pool.map(_stream, [server] * 2, (full, plain), (first, neighbour)))
        workers, before, killed_at = _workers(server), _drafts(setup, server), None
        if recovery := setup[RECOVERY]:
            victim = server.running(recovery.detail)[-1]
            victim.suspend()
            streaming = pool.submit(_stream, server, full, second)
            killed_at = _kill_midway(victim, second, streaming)
            streaming.result()
            before *= recovery.detail == WORKER  # A new core counts from 0.
        else:
            _stream(server, full, second)
        drafted, accepted = (_drafts(setup, server) - before).tolist()
        return Run(first, neighbour, second, workers, _workers(server), killed_at, drafted, accepted, server.log)


def _stream(server, fields, reply):
    """Fills in the reply as it comes."""
    content = [{"type": "text", "text": TEXT}, image_part()] if reply.has_image else TEXT
    options = {"temperature": 0, "logprobs": True, "top_logprobs": 5, "stream_options": {"include_usage": True}}
    for chunk in server.client.with_options(timeout=START_SECONDS).chat.completions.create(
        model=fields["model"],
        messages=[{"role": "user", "content": content}],
        stream=True,
        extra_body=fields | options | {"return_tokens_as_token_ids": True},
    ):
        for choice in chunk.choices:
            reply.text += choice.delta.content or ""
            reply.finish_reason = choice.finish_reason
            for entry in choice.logprobs.content if choice.logprobs else ():
                reply.tokens.append(_id_of(entry))
                reply.scores.append({_id_of(each): each.logprob for each in (entry, *entry.top_logprobs)})
    reply.prompt_tokens = chunk.usage.prompt_tokens
    assert chunk.usage.completion_tokens == len(reply.tokens)


def _kill_midway(victim, reply, streaming):
    """It runs only in short turns, or a tiny model would finish before the signal came."""
    while len(reply.tokens) < TOKENS_BEFORE_THE_KILL and not streaming.done():
        victim.resume()
        time.sleep(0.001)
        victim.suspend()
        time.sleep(0.02)
    victim.kill()
    return len(reply.tokens)


def image_part():
    IMAGE.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _id_of(entry):
    return int(entry.token.removeprefix("token_id:"))


def _workers(server):
    return [process.pid for process in server.running(WORKER)]


def _drafts(setup, server):
    """How many tokens were drafted so far, and how many of them accepted."""
    names = ("spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total")
    return torch.tensor([server.metric(name) if setup[SPECULATION] else 0 for name in names])
