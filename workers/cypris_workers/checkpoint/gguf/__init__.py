"""A checkpoint in GGUF, whose metadata stands in for config.json and the tokenizer's files."""

import logging
from collections.abc import Collection

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint, Naming, Shapes, Weights
from cypris_workers.checkpoint.gguf.config import read_architecture, read_config
from cypris_workers.checkpoint.gguf.header import Entry, Header, Metadata, read_header
from cypris_workers.checkpoint.gguf.locate import locate
from cypris_workers.checkpoint.gguf.names import find_sources
from cypris_workers.checkpoint.gguf.stated import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS, Stated
from cypris_workers.checkpoint.gguf.tensors import Mapper, join_expansion, map_entries, open_tensor
from cypris_workers.checkpoint.gguf.tokenizer import Vocabulary
from cypris_workers.checkpoint.repository import Repository
from cypris_workers.checkpoint.sources import Source
from cypris_workers.checkpoint.stored import map_tensor
from cypris_workers.checkpoint.text import build_text_interface

SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}

log = logging.getLogger(__name__)


def find_gguf(repository: Repository, *, preferred: bool) -> Checkpoint | None:
    """Where there are other weights too, GGUF is taken only if it is `preferred` or the name has a :TAG."""
    parts = locate(repository, preferred=preferred)
    return Gguf([read_header(path) for path in parts], map_tensor) if parts else None


class Gguf:
    folder = None

    def __init__(self, parts: list[Header], mapper: Mapper) -> None:
        self._metadata, self._entries = _join_parts(parts)
        log.info("Reading the GGUF file %s.", self._metadata.path)
        self._architecture = read_architecture(self._metadata)
        self._stored = map_entries(self._entries.values(), mapper)
        self.config = read_config(Stated(self._metadata, self._architecture, self._stored))

    def sources(self, shapes: Shapes, naming: Naming) -> dict[str, Source]:
        return find_sources(shapes, self._architecture, self._entries)

    def weights(self, shapes: Shapes, projections: Collection[str]) -> Weights:
        weights: Weights = {}
        for key in self._entries.keys() - {DIVISORS, SHORT_DIVISORS, LONG_DIVISORS}:
            weights[key] = open_tensor(self._entries[key], self._stored[key], *self._interleaving(key))
        for key in (key for key in shapes if ".attn_kv_b." in key):  # Files have it whole, in halves, or both.
            keys, values = (weights.pop(key.replace("_kv_", half), None) for half in ("_k_", "_v_"))
            if keys and values and key not in weights:
                weights[key] = join_expansion(key, shapes[key], self.config["num_attention_heads"], keys, values)
        return weights

    def text(self, options: ModelConfig, vocab_size: int) -> TextInterface:
        vocabulary = Vocabulary(self._metadata)
        sampling = {
            name: round(value, 6)  # They are float32.
            for name, key in SAMPLING_KEYS.items()
            if (value := self._metadata.get(f"general.sampling.{key}", int | float, None)) is not None
        }
        return build_text_interface(options, vocab_size, vocabulary.build, vocabulary.end_tokens(), sampling)

    def _interleaving(self, key: str) -> tuple[int, int]:
        """Heads, and their size. llama.cpp rotates neighbouring lanes in Llama, so its converter reorders Q and K."""
        if self._architecture != "llama":
            return 0, 0
        queries, keys = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        heads = {".attn_q.": queries, ".attn_k.": keys, ".attn_qkv.": queries + keys}
        return sum(count for part, count in heads.items() if part in key), self.config["head_dim"]


def _join_parts(headers: list[Header]) -> tuple[Metadata, dict[str, Entry]]:
    """Only the first part has the model's metadata."""
    entries: dict[str, Entry] = {}
    for index, (metadata, own) in enumerate(headers):
        number, count = metadata.get("split.no", int, 0), metadata.get("split.count", int, 1) or 1
        if (number, count) != (index, len(headers)):
            raise StartupError(
                f"{metadata.path} is part {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf, beside the others"
            )
        for entry in own:
            if entries.setdefault(entry.key, entry) is not entry:
                raise StartupError(f"{entry.key} is in both {entries[entry.key].path.name} and {entry.path.name}")
    return headers[0][0], entries
