"""A worker that has a tokenizer and no model. It speaks the real protocol, and takes as long for a step as it is told.

Its output is a run of consecutive token ids, whose start depends on the prompt.
"""

import json
import mmap
import os
import socket
import struct
import time
import zlib
from array import array
from dataclasses import dataclass
from pathlib import Path

from cypris_proto import worker_messages as messages
from cypris_proto.description import (
    Device,
    LayerGroup,
    MemoryNeeds,
    ModelDescription,
    RankDescription,
    TextInterface,
    TokenizerFiles,
)
from cypris_proto.sampling import TokenScore
from cypris_proto.shm_queue import PeerGoneError, QueueReader, QueueWriter

FIRST_WORD, WORDS = 1000, 4000  # In a usual vocabulary these are common pieces, and none is a control token.
PACE = struct.Struct("d")  # Seconds a step, in a file that the rig rewrites.
LENGTH = 8192
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def output_of(prompt, count):
    start = zlib.crc32(array("i", prompt)) + len(prompt)
    return [FIRST_WORD + (start + step) % WORDS for step in range(count)]


@dataclass(slots=True)
class Row:
    new: messages.NewRow
    start: int
    computed: int


def serve(launch, parent):
    parent.on_question = lambda: None
    replies = QueueWriter([socket.socket(fileno=launch.results_fd)])
    orders = QueueReader(socket.socket(fileno=launch.steps_fd), messages.ToWorker)
    described = messages.Described(_description(), _text(Path(launch.node.model.model)))
    try:
        replies.send(messages.Opened(None, None))
        for answer in (described, messages.Loaded(), messages.Ready()):
            orders.receive()
            replies.send(answer)
        _run_steps(orders, replies)
    except PeerGoneError:
        return


def _run_steps(orders, replies):
    with open(Path(os.environ["HOLLOW_FOLDER"], "pace"), "rb") as file:
        pace = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    rows = {}
    while True:
        step = orders.receive()
        due, result = time.monotonic() + PACE.unpack(pace)[0], _run(step, rows)
        if (left := due - time.monotonic()) > 0:
            time.sleep(left)
        replies.send(result)


def _run(step, rows):
    for new in step.new_rows:
        rows[new.row] = Row(new, zlib.crc32(new.tokens[: 4 * new.prompt_len]), new.computed)
    result = messages.StepResult([], {}, {})
    for entry, (number, count, samples) in enumerate(zip(step.rows, step.counts, step.samples, strict=True)):
        row = rows[number]
        row.computed += count
        token, sampling = FIRST_WORD + (row.start + row.computed) % WORDS, row.new.sampling
        result.tokens.append([token] if samples else [])
        if samples and sampling.logprobs is not None:
            result.scores[entry] = [_score(token, sampling.logprobs)]
        if sampling.prompt_logprobs is not None:
            scored = range(row.computed - count + 1, min(row.computed + 1, row.new.prompt_len))
            scores = [_score(FIRST_WORD, sampling.prompt_logprobs) for _ in scored]
            result.prompt_scores |= {entry: messages.PromptScores(scored.start, scores)} if scores else {}
    return result


def _score(token, top):
    return TokenScore(-1.0, list(range(token, token + top)), [-1.0 - rank for rank in range(top)], 1)


def _description():
    host = Device("cpu", "no device", "here", 2**36, 2**36)
    rank = RankDescription("nothing", host, host, MemoryNeeds(weights=1, context=0, buffers={}, per_cached_token=1))
    return ModelDescription("HollowModel", "float32", LENGTH, LENGTH, [LayerGroup()], [rank], heads=1, kv_heads=1)


def _text(folder):
    definition, settings, template = (folder / "tokenizer.json").read_bytes(), {}, folder / "chat_template.jinja"
    if (folder / "tokenizer_config.json").exists():
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    parsed = json.loads(definition)
    size = max([len(parsed["model"]["vocab"]), *(added["id"] + 1 for added in parsed["added_tokens"])])
    names = {name: token for name in ("bos_token", "eos_token") if isinstance(token := settings.get(name), str)}
    ends = [added["id"] for added in parsed["added_tokens"] if added["content"] == names.get("eos_token")]
    chat = template.read_text() if template.exists() else settings.get("chat_template")
    files = TokenizerFiles(definition, names, None, chat if isinstance(chat, str) else PLAIN_TEMPLATE)
    return TextInterface(size, files, ends, {})
