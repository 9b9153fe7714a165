"""A GGUF file's tensors, with their rows in Hugging Face's order."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf.header import Entry
from cypris_workers.checkpoint.sources import Weight, unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.gguf import BLOCK_TYPES
from cypris_workers.formats.quantized import Quantized

Mapper = Callable[[Path, str, tuple[int, ...], torch.dtype, int], Stored]  # Like `map_tensor`.

PLAIN_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}


def map_entries(entries: Iterable[Entry], mapper: Mapper) -> dict[str, Stored]:
    """By key, as they lie in their files: a quantized matrix is rows of bytes, and so is a stack of them."""
    mapped: dict[str, Stored] = {}
    ends: dict[Path, int] = {}
    for entry in sorted(entries, key=lambda entry: entry.start):
        if entry.start < ends.get(entry.path, 0):
            raise StartupError(f"{entry.path} is damaged: {entry.key} overlaps the tensor before it")
        stored = mapped[entry.key] = mapper(entry.path, entry.key, *_form(entry), entry.start)
        ends[entry.path] = entry.start + math.prod(stored.shape) * stored.dtype.itemsize
    return mapped


def open_tensor(entry: Entry, stored: Stored, interleaved_heads: int, head_size: int) -> Weight:
    """In so many leading heads, the file alternates between the rows of a head's two halves."""
    rows, order = stored.shape[0], None
    if 0 < (interleaved := interleaved_heads * head_size) <= rows:  # The loader refuses any other shape.
        order = torch.arange(rows)
        order[:interleaved] = torch.arange(interleaved).view(-1, head_size // 2, 2).mT.flatten()

    def read(piece: slice = slice(None)) -> Tensor:
        return stored.read()[piece if order is None else order[piece]]

    if entry.type in PLAIN_TYPES:
        return replace(stored, read=read)
    block = BLOCK_TYPES[entry.type]

    def unpack(piece: slice, device: torch.device) -> Unpacked:
        return block.unpack_rows(read(piece).to(device))

    return Quantized(block.name, entry.path, entry.key, rows, block.layout(entry.shape[-1]), unpack)


def join_expansion(key: str, shape: tuple[int, ...], heads: int, keys: Weight, values: Weight) -> Stored:
    """DeepSeek's kv_b_proj, from its halves: [heads, latent, key lanes] and [heads, value lanes, latent]."""
    (rows, latent), lanes = shape, keys.shape[-1]
    for half, wanted in ((keys, (heads, latent, lanes)), (values, (heads, rows // heads - lanes, latent))):
        if half.shape not in (wanted, (heads * wanted[1], wanted[2])):
            raise StartupError(f"{half} has shape {list(half.shape)}, but the config implies {list(wanted)}")

    def read() -> Tensor:
        of_keys, of_values = (unpacked(half).read().float().view(heads, -1, half.shape[-1]) for half in (keys, values))
        return torch.cat([of_keys.mT, of_values], dim=1).view(shape)

    return Stored(keys.path, key, shape, torch.float32, read, computed=True)


def _form(entry: Entry) -> tuple[tuple[int, ...], torch.dtype]:
    if entry.type in PLAIN_TYPES:
        return entry.shape, PLAIN_TYPES[entry.type]
    if not (block := BLOCK_TYPES.get(entry.type)):
        supported = ", ".join(["F32", "F16", "BF16", *(block.name for block in BLOCK_TYPES.values())])
        raise StartupError(f"{entry} has the type {_type_name(entry.type)}; the supported ones are {supported}")
    if len(entry.shape) < 2 or entry.shape[-1] % block.length:
        raise StartupError(f"{entry} has shape {list(entry.shape)}, which is not a matrix of whole {block.name} blocks")
    return (math.prod(entry.shape[:-1]), entry.shape[-1] // block.length * block.size), torch.uint8


def _type_name(number: int) -> str:
    from gguf import GGMLQuantizationType  # A file that loads does not wait for this import.

    return next((kind.name for kind in GGMLQuantizationType if kind == number), f"number {number}")
