"""The rows that an adapter adds to the embedding or the head, or replaces in them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cypris_proto.errors import StartupError
from cypris_workers.adapters.files import Saved
from cypris_workers.adapters.weights import TokenRows
from cypris_workers.checkpoint.sources import Weight, unpacked
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.formats.cutting import Cut

COMPARED_AT_ONCE = 2**21  # Elements.
LEAST_QUANTIZATION_ERROR = 1 / 16  # Of a row's length. It covers FP8, and 8 bits with one scale for a row.


@dataclass(frozen=True)
class BaseTable:
    name: str  # For errors.
    rows: int
    width: int
    weight: Weight | None  # None if it was drawn at random: then no saved row counts as a change.


@dataclass(frozen=True)
class SavedRows:
    """Each replaces rows of those before it."""

    whole: Saved | None = None
    added: Saved | None = None  # They follow the base's.
    trained: Saved | None = None
    trained_ids: tuple[int, ...] = ()

    def check(self, base: BaseTable) -> None:
        for saved in filter(None, (self.whole, self.added)):
            saved.check(None, base.width)
        if self.trained:
            if not self.trained_ids or min(self.trained_ids) < 0:
                raise StartupError(f"trainable_token_indices does not say which tokens {self.trained} has")
            self.trained.check(len(self.trained_ids), base.width)


def read_token_rows(saved: SavedRows, base: BaseTable, vocab_size: int, most: int) -> TokenRows | None:
    rows: dict[int, Tensor] = {}
    for ids, values in _pieces(saved, base, most):
        rows |= zip(ids, values.float(), strict=True)
        _check_count(len(rows), base, most)
    if lacking := [token for token in range(base.rows, vocab_size) if token not in rows]:
        raise StartupError(
            f"it adds the token {lacking[0]}, but has no row of the {base.name} for it: "
            "save it with save_embedding_layers=True"
        )
    if not (ids := sorted(rows)):
        return None
    if ids[-1] >= vocab_size:
        raise StartupError(f"it has a row of the {base.name} for the token {ids[-1]}, but only {vocab_size} tokens")
    return TokenRows(torch.tensor(ids), torch.stack([rows[token] for token in ids]))


def _check_count(count: int, base: BaseTable, most: int) -> None:
    if count > most:
        raise StartupError(
            f"it adds or changes more rows of the {base.name} than the {most} of --lora-extra-vocab-size: if the whole "
            "table was trained (modules_to_save), merge the adapter into the model"
        )


def _pieces(saved: SavedRows, base: BaseTable, most: int) -> Iterator[tuple[list[int], Tensor]]:
    if (whole := saved.whole) and base.weight:
        shared, at_once = min(whole.shape[0], base.rows), max(1, COMPARED_AT_ONCE // base.width)
        for first in range(0, shared, at_once):
            values = whole.rows(first, min(first + at_once, shared)).read()
            changed = _differ(values, Cut(rows=range(first, first + len(values))).apply(base.weight)).nonzero()[:, 0]
            yield (changed + first).tolist(), whole.finite(values[changed])
    beyond = whole.rows(base.rows, whole.shape[0]) if whole and whole.shape[0] > base.rows else None
    for added in filter(None, (beyond, saved.added)):
        yield list(range(base.rows, base.rows + added.shape[0])), added.finite()
    if saved.trained:
        _check_count(len(saved.trained_ids), base, most)
        yield list(saved.trained_ids), saved.trained.finite()


def _differ(values: Tensor, base: Weight) -> Tensor:
    """For each row. A trainer may have held the table in another type, or without the base's quantization."""
    if isinstance(base, Stored):
        if (own := base.read()).dtype == values.dtype and torch.equal(own, values):
            return torch.zeros(len(values), dtype=torch.bool)
        return (own.half() != values.half()).any(1) & (own.bfloat16() != values.bfloat16()).any(1)
    own, error = unpacked(base).read(), max(4 / 2**base.layout.bits, LEAST_QUANTIZATION_ERROR)
    is_close: Tensor = (values - own).norm(dim=1) <= error * own.norm(dim=1)
    return ~is_close
