"""A checkpoint in GGUF, whose metadata stands in for config.json and the tokenizer's files."""

import logging
from pathlib import Path

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint, Shapes, Weights
from cypris_workers.checkpoint.files import Repository
from cypris_workers.checkpoint.gguf.config import HEAD, ROPE_DIVISORS, read_architecture, read_config
from cypris_workers.checkpoint.gguf.header import Entry, Metadata, read_header
from cypris_workers.checkpoint.gguf.locate import locate
from cypris_workers.checkpoint.gguf.tensors import key_of, map_entries, open_tensor
from cypris_workers.checkpoint.gguf.tokenizer import Vocabulary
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
    return Gguf(parts) if parts else None


class Gguf:
    def __init__(self, parts: list[Path]) -> None:
        log.info("Reading the GGUF file %s.", parts[0])
        self._metadata, self._entries = _read_parts(parts)
        self._architecture = read_architecture(self._metadata)
        self._stored = map_entries(self._entries.values())
        self.config = read_config(self._metadata, self._architecture, self._stored)

    def weights(self, shapes: Shapes) -> Weights:
        names = {key_of(name): name for name in shapes}
        if missing := [key for key in names if key not in self._entries and key != HEAD]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise StartupError(f"{self._metadata.path} lacks {missing[0]}{more}")
        weights: Weights = {}
        for key in self._entries.keys() - {ROPE_DIVISORS}:
            # llama.cpp rotates neighbouring values in this architecture, so its converter reorders Q and K.
            interleaved = self._architecture == "llama" and (".attn_q." in key or ".attn_k." in key)
            head = self.config["head_dim"] if interleaved else None
            weights[names.get(key, key)] = open_tensor(self._entries[key], self._stored[key], head)
        return weights

    def text(self, options: ModelConfig, vocab_size: int) -> TextInterface:
        vocabulary = Vocabulary(self._metadata)
        sampling = {
            name: round(value, 6)  # They are float32.
            for name, key in SAMPLING_KEYS.items()
            if (value := self._metadata.get(f"general.sampling.{key}", int | float, None)) is not None
        }
        return build_text_interface(options, vocab_size, vocabulary.build, vocabulary.end_tokens(), sampling)


def _read_parts(paths: list[Path]) -> tuple[Metadata, dict[str, Entry]]:
    """Only the first part has the model's metadata."""
    headers = [read_header(path) for path in paths]
    entries: dict[str, Entry] = {}
    for index, (metadata, own) in enumerate(headers):
        number, count = metadata.get("split.no", int, 0), metadata.get("split.count", int, 1) or 1
        if (number, count) != (index, len(paths)):
            raise StartupError(
                f"{metadata.path} is part {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf, beside the others"
            )
        for entry in own:
            if entries.setdefault(entry.key, entry) is not entry:
                raise StartupError(f"{entry.key} is in both {entries[entry.key].path.name} and {entry.path.name}")
    return headers[0][0], entries
