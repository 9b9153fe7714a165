"""The one form that every quantized matrix takes in memory, on a GPU and on a CPU.

A row is a run of codes. Each `group` of them shares a scale, and a weight is one of

    scale * (code - 2 ** (bits - 1) - zero)   integers; `zeros` may be absent
    scale * code + offset                     integers with `offsets`
    scale * table[code]                       4 bits, with one table for the matrix or one for each row
    scale * code                              8 bits: the byte is an int8, which may have a zero, or a float8_e4m3fn

With `steps`, each 16 codes also have a byte that multiplies their group's scale. It is an int8; or, beside
offsets, its low nibble multiplies the scale and its high nibble the offset.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cypris_kernels.packed.planes import BLOCK, PLANE_BITS, join_planes, split_planes

STEP = 16  # Codes that share a step. Every group is a multiple of it.
UNUSED = -1  # In `order`: a column of padding.
FLOAT4 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))  # float4_e2m1's table.

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Matrices with equal layouts and orders can be stacked into one."""

    inputs: int
    columns: int  # Codes in a row: a multiple of BLOCK. Without an order it equals `inputs`.
    bits: int  # A key of PLANE_BITS.
    group: int  # The last group of a row may be short.
    scale_dtype: torch.dtype  # float16, bfloat16 or float32; that of offsets and of rows' tables too.
    kind: Literal["integer", "float8", "table", "row tables"] = "integer"
    shift: Literal["zeros", "offsets"] | None = None
    table: tuple[float, ...] = ()
    stepped: bool = False
    # If set, the checkpoint is made for 8-bit activations, and this caps the peak that a token is scaled by.
    activation_peak: float | None = None

    def __post_init__(self) -> None:
        assert self.bits in PLANE_BITS and self.columns % BLOCK == 0 and self.group % STEP == 0
        assert self.kind == "integer" or (self.bits == (8 if self.kind == "float8" else 4) and not self.shift)
        assert len(self.table) == (16 if self.kind == "table" else 0)
        assert self.activation_peak is None or (self.bits == 8 and self.groups == 1 and not self.shift)
        assert self.bits < 8 or not (self.stepped or self.shift == "offsets")

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)


class Unpacked(NamedTuple):
    """Some rows with a byte to each code: what formats produce."""

    codes: Tensor  # [rows, columns] uint8
    scales: Tensor  # [rows, groups]
    shifts: Tensor | None = None  # [rows, groups]: zeros as int8, or offsets.
    steps: Tensor | None = None  # [rows, columns / STEP] uint8
    tables: Tensor | None = None  # [rows, 16]


@dataclass(frozen=True)
class Packed:
    """Every tensor is contiguous."""

    layout: Layout
    low: Tensor  # [rows, bytes] uint8: see `planes`.
    high: Tensor | None
    scales: Tensor
    shifts: Tensor | None
    steps: Tensor | None
    tables: Tensor | None  # [rows, 16], or the layout's table as [1, 16] float32.
    order: Tensor | None  # [columns] int32: the input that each column multiplies, or UNUSED.

    @classmethod
    def empty(
        cls, layout: Layout, rows: int, order: Tensor | None, device: torch.device, allocate: Allocate | None = None
    ) -> "Packed":
        """Safe to multiply with before its rows are written. `allocate` gives the memory of those rows."""

        def part(width: int, dtype: torch.dtype) -> Tensor:
            return allocate((rows, width), dtype) if allocate else torch.empty(rows, width, dtype=dtype, device=device)

        low, high = (bits * layout.columns // 8 for bits in PLANE_BITS[layout.bits])
        tables = part(16, layout.scale_dtype) if layout.kind == "row tables" else None
        return cls(
            layout,
            part(low, torch.uint8),
            part(high, torch.uint8) if high else None,
            part(layout.groups, layout.scale_dtype),
            part(layout.groups, torch.int8 if layout.shift == "zeros" else layout.scale_dtype)
            if layout.shift
            else None,
            part(layout.columns // STEP, torch.uint8) if layout.stepped else None,
            torch.tensor([layout.table], device=device) if layout.table else tables,
            None if order is None else order.to(device, torch.int32),
        )

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: slice | Tensor) -> "Packed":
        """A slice is a view."""
        shared = ("order", "tables") if self.layout.table else ("order",)
        return replace(self, **{name: part[rows] for name, part in self._tensors().items() if name not in shared})  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._tensors().values())

    def write(self, source: Unpacked) -> None:
        targets = (
            self.low,
            self.high,
            self.scales,
            self.shifts,
            self.steps,
            None if self.layout.table else self.tables,
        )
        for target, part in zip(targets, (*split_planes(source.codes, self.layout.bits), *source[1:]), strict=True):
            assert (target is None) == (part is None), "the rows do not have the parts that their layout names"
            if target is not None and part is not None:
                target.copy_(part)

    def read(self) -> Unpacked:
        codes = join_planes(self.low, self.high, self.layout.bits)
        return Unpacked(codes, self.scales, self.shifts, self.steps, self.tables)

    def _tensors(self) -> dict[str, Tensor]:
        return {field.name: part for field in fields(self) if isinstance(part := getattr(self, field.name), Tensor)}
