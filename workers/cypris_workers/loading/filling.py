"""Fills a model that has its memory: from a checkpoint's tensors, or with random ones."""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import torch
from torch import Tensor, nn

from cypris_kernels.packed.layout import Packed
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.quantized import Quantized
from cypris_workers.layers.parameters import PackedBank, Target, checkpoint_tensors, matrix_names
from cypris_workers.loading.banks import Bank, Matched
from cypris_workers.progress import progress_bar

READERS = 8
DUMMY_STD = 0.02


def load_tensors(model: nn.Module, weights: Matched, device: torch.device, title: str = "Loading weights") -> None:
    def load(source: Stored | Quantized | Bank, target: Target) -> None:
        """The target was placed after the source's form."""
        if isinstance(source, Bank):
            for expert in range(source.count):
                load(source.member(expert), cast(Tensor | PackedBank, target)[expert])
        elif isinstance(source, Quantized):
            source.fill(cast(Packed, target), device)
        else:
            source.fill(cast(Tensor, target))

    _fill(model, title, lambda name, target: load(weights[name], target))


def draw_tensors(model: nn.Module, seed: int, share: int, title: str = "Drawing weights") -> None:
    """Random weights that depend only on the seed, the tensor's name, the kind of device and a matrix's `share`."""
    matrices = matrix_names(model)

    def draw(name: str, target: Target) -> None:
        assert isinstance(target, Tensor)
        own_seed = zlib.crc32(f"{seed} {name}".encode()) + (share if name in matrices else 0)
        generator = torch.Generator(target.device).manual_seed(own_seed)
        target.normal_(1.0 if name.endswith("norm.weight") else 0.0, DUMMY_STD, generator=generator)

    _fill(model, title, draw)


def _fill(model: nn.Module, title: str, fill: Callable[[str, Target], None]) -> None:
    targets = dict(checkpoint_tensors(model))
    with ThreadPoolExecutor(READERS) as pool, progress_bar(title, sum(t.nbytes for t in targets.values())) as advance:
        for _, target in zip(pool.map(fill, targets, targets.values()), targets.values(), strict=True):
            advance(target.nbytes)
