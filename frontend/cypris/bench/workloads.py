"""The workloads. Changing one makes its published figures incomparable.

Prompts are token ids and the end token is ignored, so every server does the same work.
"""

import random
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

TOKEN_IDS = range(300, 30000)

Body = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    users: int
    requests_each: int
    prompt: tuple[int, int]  # The fewest and the most tokens.
    output: tuple[int, int]
    shared_prefix: int = 0
    sampling: Body = field(default_factory=lambda: {"temperature": 0})
    twin: str | None = None  # The workload whose requests it repeats, so that only the sampling differs.


ROLEPLAY = {"temperature": 0.9, "top_p": 0.95, "top_k": 64, "min_p": 0.05, "repetition_penalty": 1.1}
CREATIVE = {
    **ROLEPLAY,
    "dry_multiplier": 0.8,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_sequence_breakers": ["\n", ":", '"', "*"],
    "xtc_threshold": 0.1,
    "xtc_probability": 0.5,
    "cache_salt": "creative",  # It must not find its twin's prompts cached.
}
_RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 200},
}
# No output is long enough to complete it, and the bounds keep random weights moving through all its parts.
RECORDS_SCHEMA = {
    "type": "array",
    "minItems": 500,
    "items": {"type": "object", "properties": _RECORD, "required": list(_RECORD), "additionalProperties": False},
}
RECORDS = {
    "temperature": 0,
    "response_format": {"type": "json_schema", "json_schema": {"name": "records", "schema": RECORDS_SCHEMA}},
    "cache_salt": "records",
}
GPU_WORKLOADS = {
    "single": Workload(1, 4, (128, 128), (256, 256)),
    "chat": Workload(32, 4, (256, 1792), (64, 448)),
    "saturate": Workload(256, 2, (128, 896), (64, 448)),
    "long": Workload(1, 3, (16384, 16384), (64, 64)),
    "prefix": Workload(64, 3, (64, 192), (128, 128), shared_prefix=4096),
    "sampled": Workload(64, 2, (64, 192), (128, 384), sampling=ROLEPLAY),
}
WORKLOADS = {
    **GPU_WORKLOADS,
    "chat-schema": Workload(32, 4, (256, 1792), (64, 448), sampling=RECORDS, twin="chat"),
    "dry-xtc": Workload(64, 2, (64, 192), (128, 384), sampling=CREATIVE, twin="sampled"),
    "sampled-8k": Workload(64, 2, (64, 192), (128, 384), shared_prefix=8192, sampling=ROLEPLAY),
    "dry-xtc-8k": Workload(64, 2, (64, 192), (128, 384), shared_prefix=8192, sampling=CREATIVE, twin="sampled-8k"),
    "cpu-single": Workload(1, 3, (128, 128), (128, 128)),
    "cpu-batch": Workload(8, 2, (64, 256), (64, 128)),
}


# Not a throughput: a long prompt arrives among live streams, with a short one just behind it.
INTERRUPTION = "interruption"
LIVE_STREAMS = Workload(16, 1, (128, 128), (256, 256))
LONG_PROMPT = Workload(1, 1, (16384, 16384), (2, 2))
SHORT_PROMPT = Workload(1, 1, (128, 128), (2, 2))

# Not one either: long prompts are sent one by one, and then again. By then a small KV cache has evicted each.
RETURNING = "returning"
RETURNING_CHATS = Workload(1, 5, (16384, 16384), (2, 2))


def scripts(workload: Workload, models: list[str], seed: str) -> list[list[Body]]:
    """The requests that each user sends, one after another. Users take the models in turn."""
    rng = random.Random(seed)
    prefix = rng.choices(TOKEN_IDS, k=workload.shared_prefix)

    def request(model: str) -> Body:
        return {
            "model": model,
            "prompt": prefix + rng.choices(TOKEN_IDS, k=rng.randint(*workload.prompt)),
            "max_tokens": rng.randint(*workload.output),
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **workload.sampling,
        }

    return [[request(model) for _ in range(workload.requests_each)] for model in islice(cycle(models), workload.users)]
