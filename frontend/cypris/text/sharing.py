"""Builds a tokenizer around another's vocabulary and merges.

The library holds the GIL while it reads those, for a tenth of a second or several, and every stream would wait. They
are also nearly all of a tokenizer's memory.
"""

from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

_EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
_parts = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def build_like(definition: bytes, other: Tokenizer, its_definition: bytes) -> Tokenizer:
    """It equals `Tokenizer.from_buffer(definition)`, which it falls back on where the two have too little in common."""
    parts = _parts(definition)
    if parts["model"] == _parts(its_definition)["model"]:
        tokenizer = Tokenizer.from_buffer(msgspec.json.encode({**parts, "model": _EMPTY_MODEL, "added_tokens": []}))
        tokenizer.model = other.model
        added = msgspec.json.decode(parts.get("added_tokens", b"[]"), type=list[dict[str, Any]])
        ids = [entry.pop("id") for entry in added]
        tokenizer.add_tokens([AddedToken(**entry) for entry in added])
        if ids == [tokenizer.token_to_id(entry["content"]) for entry in added]:
            return tokenizer
    return Tokenizer.from_buffer(definition)
