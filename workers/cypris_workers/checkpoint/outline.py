"""Opens a checkpoint for a plan. No weights are downloaded, and none need be there."""

import logging
import os
from functools import cached_property
from pathlib import Path

import torch

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.assumed import Assumed
from cypris_workers.checkpoint.assumed.tensors import filled, stand_in
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.folder import Folder
from cypris_workers.checkpoint.gguf import Gguf
from cypris_workers.checkpoint.gguf.header import read_header
from cypris_workers.checkpoint.gguf.locate import all_present, choose_parts
from cypris_workers.checkpoint.gguf.remote import hub_header
from cypris_workers.checkpoint.opening import open_repository
from cypris_workers.checkpoint.repository import CONFIG_FILES, Repository
from cypris_workers.checkpoint.stored import Stored

log = logging.getLogger(__name__)


class ConfigsOnly(Repository):
    """Whatever is asked for, only configs are downloaded. The folder also has what was cached before."""

    def _download(self, patterns: list[str], unwanted: list[str]) -> Path:
        return self._snapshot

    @cached_property
    def _snapshot(self) -> Path:
        return super()._download(CONFIG_FILES, ["*/*"])


def outline_checkpoint(options: ModelConfig) -> Checkpoint:
    """An `Assumed` one, unless the headers of its weights can be had."""
    path = Path(os.path.expanduser(options.model))
    if path.suffix.lower() == ".json" and not os.path.isdir(path):
        return Assumed(Folder(Repository(str(path.absolute().parent)), options.load_format, path.name))
    repository = ConfigsOnly.of(options)
    checkpoint = open_repository(repository, options, _outline_gguf)
    if isinstance(checkpoint, Folder):
        try:
            _ = checkpoint.stored
        except StartupError as error:
            if os.path.isdir(path):
                log.info("Going by the config alone, because %s.", error)
            return Assumed(checkpoint)
    return checkpoint


def _outline_gguf(repository: Repository, *, preferred: bool) -> Checkpoint | None:
    repository, names = choose_parts(repository, preferred=preferred)
    if not names:
        return None
    if os.path.isdir(folder := os.path.expanduser(repository.name)):
        headers = [read_header(path) for path in all_present([Path(folder, name) for name in names])]
    else:
        headers = [hub_header(repository, name) for name in names]
    return Gguf(headers, _ones)


def _ones(path: Path, key: str, shape: tuple[int, ...], dtype: torch.dtype, start: int) -> Stored:
    """In place of `map_tensor`. Ones are valid divisors for RoPE, which are read with the config."""
    return stand_in(path, key, filled(shape, dtype, 1))
