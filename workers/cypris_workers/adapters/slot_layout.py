"""Lays a rank's share of a LoRA out in host memory, just as it will lie in a slot."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cypris_kernels.lora.slots import EMBEDDING, EMBEDDING_ROWS, FIRST_LAYER, GRAIN, HEAD, HEAD_ROWS, NO_TOKEN, Site
from cypris_proto.config import AdapterConfig
from cypris_proto.errors import StartupError
from cypris_workers.adapters.host_copy import HostCopy
from cypris_workers.adapters.settings import check_rank
from cypris_workers.adapters.targets import linear_layers
from cypris_workers.adapters.weights import Lora, LowRank, TokenRows
from cypris_workers.checkpoint.stored import type_name
from cypris_workers.formats.cutting import Cut, Kept
from cypris_workers.layers.linear import Embedding, MergedLinear
from cypris_workers.models.config import DecoderConfig
from cypris_workers.models.model import Model
from cypris_workers.parallel.peers import Peers

UP, DOWN = 2, 1  # Fields of a directory's entry.


class SlotContents(NamedTuple):
    """A line of each of `Slots`' tables. The weights may end early."""

    weights: HostCopy
    directory: HostCopy
    token_ids: HostCopy


class _Target(NamedTuple):
    """This rank's share of one part of a layer."""

    entry: int
    inputs: int
    outputs: int
    cut: Cut = Cut()


class _Piece(NamedTuple):
    entry: int
    field: int
    shape: tuple[int, int]  # Zeros fill what the values leave.
    values: Tensor
    columns: Kept | None = None
    scale: float = 1


class SlotLayout:
    """Gives each layer of a rank its entries. Every rank at an end of the model has a whole embedding's or head's."""

    def __init__(self, model: Model, config: DecoderConfig, options: AdapterConfig, peers: Peers) -> None:
        assert options.max_lora_rank
        self._config, self._rank_limit, self.extra = config, options.max_lora_rank, options.extra_tokens
        self.most_rank = _in_grains(options.max_lora_rank)
        self.sites: dict[MergedLinear, Site] = {}
        self._layers: dict[str, _Target] = {}
        for path, layer in linear_layers(model).items():
            self.sites[layer] = Site(FIRST_LAYER + len(self._layers), layer.inputs, tuple(layer.parts.values()))
            for part, outputs, cut in zip(layer.part_paths(path), layer.parts.values(), layer.cuts, strict=True):
                self._layers[part] = _Target(FIRST_LAYER + len(self._layers), layer.inputs, outputs, cut)
        self.entries = FIRST_LAYER + len(self._layers)

        self.tables = [layer for layer in model.modules() if isinstance(layer, Embedding)]
        self._is_fallback, vocabulary = not model.has_own_tables, config.vocab_size + self.extra
        opens, closes = (end and model.has_own_tables for end in (peers.is_first, peers.is_last))
        self._embedding = _Target(EMBEDDING, vocabulary, config.hidden) if opens else None
        plain_head = self._layers.pop(model.head_name.removesuffix(".weight"), None)
        self._head = _Target(HEAD, config.hidden, vocabulary) if closes else plain_head
        targets = filter(None, (*self._layers.values(), self._embedding, self._head))
        self.elements = self.most_rank * sum(target.inputs + target.outputs for target in targets)
        self.elements += (opens + closes) * _in_grains(self.extra * config.hidden)

    def contents_of(self, lora: Lora, dtype: torch.dtype, device: torch.device) -> SlotContents:
        self._check(lora)
        pieces = list(self._pieces(lora))
        sizes = [_in_grains(rows * width) for rows, width in (piece.shape for piece in pieces)]
        weights, directory, start = torch.zeros(sum(sizes), dtype=dtype), np.zeros((self.entries, 3), np.int32), 0
        for piece, size in zip(pieces, sizes, strict=True):
            (rows, width), values = piece.shape, _keep_columns(piece.values, piece.columns)[:, : piece.shape[1]]
            place = weights[start : start + rows * width].view(rows, width)[: len(values), : values.shape[1]]
            if not place.copy_(values if piece.scale == 1 else values.float() * piece.scale).isfinite().all():
                raise StartupError(f"it has weights that are not finite in {type_name(dtype)}")
            directory[piece.entry, [0, piece.field]] = rows, start // GRAIN
            start += size
        token_ids = torch.full((2, self.extra), NO_TOKEN, dtype=torch.int32)
        for entry, own in self._token_rows(lora).items():
            token_ids[entry, : len(own.ids)] = own.ids
        return SlotContents(*(HostCopy(part, device) for part in (weights, torch.from_numpy(directory), token_ids)))

    def _check(self, lora: Lora) -> None:
        """All ranks refuse alike, whatever they hold."""
        ranks = [len(each.down) for each in (*lora.layers.values(), lora.embedding, lora.head) if each]
        check_rank(max(ranks, default=0), self._rank_limit)
        rows = [len(each.ids) for each in (lora.embedding_rows, lora.head_rows) if each]
        if (tokens := max([lora.vocab_size - self._config.vocab_size, *rows])) > self.extra:
            raise StartupError(f"it adds or replaces {tokens} tokens, and --lora-extra-vocab-size is {self.extra}")
        if self._is_fallback and (rows or lora.embedding or (lora.head and not self._head)):
            raise StartupError(
                f"it changes the embedding or the head's rows, which is not supported for {self._config.architecture}: "
                "that model has no native family"
            )

    def _pieces(self, lora: Lora) -> Iterator[_Piece]:
        pairs: list[tuple[_Target | None, LowRank | None]] = [
            (self._embedding, lora.embedding),
            (self._head, lora.head),
        ]
        for target, own in pairs + [(target, lora.layers.get(path)) for path, target in self._layers.items()]:
            if target and own:
                rank = _in_grains(len(own.down))
                yield _Piece(target.entry, DOWN, (rank, target.inputs), own.down, target.cut.inputs)
                yield _Piece(target.entry, UP, (rank, target.outputs), own.up.T, target.cut.rows, own.scale)
        for entry, rows in self._token_rows(lora).items():
            yield _Piece(entry, DOWN, (len(rows.ids), self._config.hidden), rows.rows)

    def _token_rows(self, lora: Lora) -> dict[int, TokenRows]:
        both = (EMBEDDING_ROWS, self._embedding, lora.embedding_rows), (HEAD_ROWS, self._head, lora.head_rows)
        return {entry: rows for entry, held, rows in both if held and rows}


def _keep_columns(matrix: Tensor, kept: Kept | None) -> Tensor:
    if kept is None:
        return matrix
    return matrix[:, kept.start : kept.stop] if isinstance(kept, range) else matrix[:, kept]


def _in_grains(size: int) -> int:
    return -(-size // GRAIN) * GRAIN
