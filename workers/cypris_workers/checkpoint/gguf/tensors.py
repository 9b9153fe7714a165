"""A GGUF file's tensors, under their Hugging Face names and with their rows in that order."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Unpacked
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf.header import Entry
from cypris_workers.checkpoint.stored import Stored, map_tensor
from cypris_workers.formats.gguf import BLOCK_TYPES
from cypris_workers.formats.quantized import Quantized

PLAIN_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def key_of(name: str) -> str:
    """What GGUF calls the tensor with this Hugging Face name."""
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
        return f"blk.{layer[1]}.{MODULES[layer[2]]}.{kind}"
    return f"{MODULES[module]}.{kind}"


def map_entries(entries: Iterable[Entry]) -> dict[str, Stored]:
    """By key, as they lie in their files: a quantized matrix is rows of bytes."""
    mapped: dict[str, Stored] = {}
    ends: dict[Path, int] = {}
    for entry in sorted(entries, key=lambda entry: entry.start):
        if entry.start < ends.get(entry.path, 0):
            raise StartupError(f"{entry.path} is damaged: {entry.key} overlaps the tensor before it")
        stored = mapped[entry.key] = map_tensor(entry.path, entry.key, *_form(entry), entry.start)
        ends[entry.path] = entry.start + math.prod(stored.shape) * stored.dtype.itemsize
    return mapped


def open_tensor(entry: Entry, stored: Stored, interleaved_head: int | None) -> Stored | Quantized:
    """With `interleaved_head`, the file alternates between the two halves of each head of that many rows."""
    rows, order = entry.shape[0], None
    if interleaved_head and rows % interleaved_head == 0:  # The loader refuses any other shape.
        order = torch.arange(rows).view(-1, interleaved_head // 2, 2).mT.flatten()

    def read(piece: slice = slice(None)) -> Tensor:
        return stored.read()[piece if order is None else order[piece]]

    if entry.type in PLAIN_TYPES:
        return replace(stored, read=read)
    block = BLOCK_TYPES[entry.type]

    def unpack(piece: slice, device: torch.device) -> Unpacked:
        return block.unpack_rows(read(piece).to(device))

    return Quantized(block.name, entry.path, entry.key, rows, block.layout(entry.shape[1]), unpack)


def _form(entry: Entry) -> tuple[tuple[int, ...], torch.dtype]:
    if entry.type in PLAIN_TYPES:
        return entry.shape, PLAIN_TYPES[entry.type]
    if not (block := BLOCK_TYPES.get(entry.type)):
        supported = ", ".join(["F32", "F16", "BF16", *(block.name for block in BLOCK_TYPES.values())])
        raise StartupError(f"{entry} has the type {_type_name(entry.type)}; the supported ones are {supported}")
    if len(entry.shape) != 2 or entry.shape[1] % block.length:
        raise StartupError(f"{entry} has shape {list(entry.shape)}, which is not a matrix of whole {block.name} blocks")
    return (entry.shape[0], entry.shape[1] // block.length * block.size), torch.uint8


def _type_name(number: int) -> str:
    from gguf import GGMLQuantizationType  # A file that loads does not wait for this import.

    return next((kind.name for kind in GGMLQuantizationType if kind == number), f"number {number}")
