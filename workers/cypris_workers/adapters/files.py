"""Finds an adapter's files, and reads its tensors."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cypris_proto.adapters import AdapterSource
from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.json_files import read_json
from cypris_workers.checkpoint.repository import Repository
from cypris_workers.checkpoint.stored import FLOAT_TYPES, span_of, type_name
from cypris_workers.checkpoint.tensor_files import list_tensors_as

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NEW_EMBEDDINGS = ("new_embeddings.safetensors", "new_embeddings.bin")  # Aphrodite's.
LARGEST_CONFIG = 2**20
LARGEST_HEADER = 2**23


@dataclass(frozen=True)
class Saved:
    """A tensor in a file. It is copied and never mapped: a trainer may rewrite the file, which would end the worker."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    strides: tuple[int, ...] | None = None
    file_size: int = 0

    def __str__(self) -> str:
        return f"{self.key} in {self.path.name}"

    def check(self, *shape: int | None) -> "Saved":
        """None stands for any size but 0."""
        if self.dtype not in FLOAT_TYPES:
            raise StartupError(f"{self} is {type_name(self.dtype)}, and not 16, 32 or 64-bit floats")
        sizes = zip(self.shape, shape, strict=False)
        if len(self.shape) != len(shape) or not all(own and wanted in (own, None) for own, wanted in sizes):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise StartupError(f"{self} has shape {list(self.shape)}, but the model and {CONFIG} imply [{wanted}]")
        return self

    def rows(self, first: int, end: int) -> "Saved":
        stride = self.strides[0] if self.strides else math.prod(self.shape[1:])
        start = self.start + first * stride * self.dtype.itemsize
        return replace(self, shape=(end - first, *self.shape[1:]), start=start)

    def read(self) -> Tensor:
        flat = torch.empty(span_of(self.shape, self.strides), dtype=self.dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                if file.readinto(flat.view(torch.uint8).numpy().data) < flat.nbytes:
                    raise StartupError(f"{self.path} is cut short: it ends before {self.key} does")
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error.strerror}") from None
        return flat.as_strided(self.shape, self.strides).contiguous() if self.strides else flat.view(self.shape)

    def finite(self, values: Tensor | None = None) -> Tensor:
        """All of its values, or those that were read before."""
        if not (values := self.read() if values is None else values).isfinite().all():
            raise StartupError(f"{self} has values that are not finite")
        return values


def repository_of(source: AdapterSource, model: ModelConfig) -> Repository:
    """--revision and --ignore-patterns are about the model alone."""
    return Repository(source.path, None, model.download_dir, model.use_modelscope)


def read_config(repository: Repository) -> dict[str, Any]:
    if os.path.isfile(os.path.expanduser(repository.name)):
        raise StartupError(f"{repository.name} is a file: give the folder with {CONFIG}")
    if not (path := _find(repository, CONFIG)):
        raise StartupError(f"{repository.name} has no {CONFIG}, so it is no PEFT adapter")
    return read_json(path, most_bytes=LARGEST_CONFIG)


def list_weights(repository: Repository) -> dict[str, Saved]:
    """With those of Aphrodite's file of added tokens, if there is one."""
    if not (path := _find(repository, *WEIGHTS)):
        raise StartupError(f"{repository.name} has no {' or '.join(WEIGHTS)}")
    paths = filter(None, (path, _find(repository, *NEW_EMBEDDINGS)))
    return {key: saved for each in paths for key, saved in list_tensors_as(Saved, each, LARGEST_HEADER).items()}


def _find(repository: Repository, *names: str) -> Path | None:
    """The first that there is. The config comes along, since a download of nothing may leave no folder."""
    return next((path for name in names if (path := repository.fetch([CONFIG, name]) / name).is_file()), None)
