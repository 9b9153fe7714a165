"""Decides what kind of checkpoint a model's name stands for."""

from collections.abc import Callable

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.folder import SUFFIXES, Folder
from cypris_workers.checkpoint.gguf import find_gguf
from cypris_workers.checkpoint.repository import Repository


def open_checkpoint(options: ModelConfig) -> Checkpoint:
    return open_repository(Repository.of(options), options, find_gguf)


def open_repository(repository: Repository, options: ModelConfig, find: Callable[..., Checkpoint | None]) -> Checkpoint:
    """`find` is like `find_gguf`."""
    preferred = "gguf" in (options.load_format, options.quantization)
    if options.load_format not in (*SUFFIXES, "dummy") and (gguf := find(repository, preferred=preferred)):
        return gguf
    if options.load_format == "gguf":
        raise StartupError(f"--load-format gguf, but {options.model} has no GGUF file")
    return Folder(repository, options.load_format, with_tokenizer=not (options.tokenizer or options.tokenizer_revision))


def folder_with_weights(checkpoint: Checkpoint, options: ModelConfig) -> Folder | None:
    """None for GGUF, and where the weights are drawn or assumed."""
    return checkpoint if isinstance(checkpoint, Folder) and options.load_format != "dummy" else None
