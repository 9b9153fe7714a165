"""The tensors that a checkpoint has for one layer. A format takes those that it knows, and says how to read them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cypris_kernels.packed.layout import STEP, Layout, Unpacked
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.stored import Stored, lacking, type_name
from cypris_workers.formats.columns import Columns, arrange_by_index, arrange_evenly
from cypris_workers.formats.quantized import Quantized

Settings = Mapping[str, Any]  # quantization_config, with its side files.
Reader = Callable[[slice, torch.device], Unpacked]

SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32,)


@dataclass
class Layer:
    name: str
    rows: int
    inputs: int
    settings: Settings
    stored: Mapping[str, Stored]  # Those of the whole checkpoint.
    taken: set[str] = field(default_factory=set)

    def find(self, suffix: str) -> Stored | None:
        return self.stored.get(f"{self.name}.{suffix}")

    def has_any(self, *suffixes: str) -> bool:
        return any(map(self.find, suffixes))

    def take(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int | None, ...]) -> Stored:
        """It must have one of the types, and one of the shapes if there are any. None stands for any size."""
        if not (tensor := self.find(suffix)):
            raise lacking([f"{self.name}.{suffix}"], {name: other.path for name, other in self.stored.items()})
        if tensor.dtype not in dtypes:
            raise StartupError(f"{tensor} is {type_name(tensor.dtype)}, not {' or '.join(map(type_name, dtypes))}")
        if shapes and not any(_fits(tensor.shape, shape) for shape in shapes):
            wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
            raise self.misshapen(tensor, wanted)
        self.drop(suffix)
        return tensor

    def drop(self, *suffixes: str) -> None:
        self.taken.update(f"{self.name}.{suffix}" for suffix in suffixes)

    def misshapen(self, tensor: Stored, wanted: str) -> StartupError:
        size = f"{self.inputs} inputs and {self.rows} outputs"
        return StartupError(f"{tensor} has shape {list(tensor.shape)}, but a layer of {size} needs {wanted}")

    def run_length(self, scales: Stored, total: int, runs: int, hint: object) -> int:
        """How many of `total` rows or inputs share each of `runs` scales. The last run may be short."""
        if runs == 1:
            return total
        even = [total // runs] if runs and total % (runs * STEP) == 0 else []
        for sizes in ([hint], even + [STEP << doublings for doublings in range(12)]):
            fitting = {size for size in sizes if type(size) is int and size > 0 and -(-total // size) == runs}
            if len(fitting) == 1:
                return fitting.pop()
        raise self.misshapen(scales, "a scale for each group of the size that the config gives")

    def columns(self, scales: Stored, groups: int, hint: object, index: str | None = None) -> Columns:
        """`index` is the tensor that has each input's group. Without it, groups are runs, perhaps of `hint` inputs."""
        if index is None:
            return arrange_evenly(self.inputs, self.run_length(scales, self.inputs, groups, hint))
        stored = self.take(index, (torch.int32, torch.int64), (self.inputs,))
        if isinstance(columns := _arrange(stored.contents(), stored.dtype, groups), int):
            raise StartupError(f"{stored} names group {columns}, but {scales.key} has {groups} groups")
        return columns

    def matrix(self, name: str, codes: Stored, columns: Columns, read: Reader, **layout: Any) -> Quantized:
        """`read` gives scales and zeros by the file's groups."""

        def read_regrouped(rows: slice, device: torch.device) -> Unpacked:
            piece = read(rows, device)
            if columns.sources is None:
                return piece
            sources = columns.sources.to(device)
            shifts = None if piece.shifts is None else piece.shifts[:, sources]
            return piece._replace(scales=piece.scales[:, sources], shifts=shifts)

        form = Layout(inputs=self.inputs, columns=columns.count, group=columns.group, **layout)
        return Quantized(name, codes.path, codes.key, self.rows, form, read_regrouped, columns.order)


def centred(zeros: Tensor, bits: int) -> Tensor:
    """Unsigned zero points as a `Layout` has them: int8, counted from the middle code."""
    return (zeros - (1 << bits - 1)).view(torch.int8)


def as_codes(fields: Tensor, bits: int) -> Tensor:
    """Unsigned fields as a `Layout` has them, which at 8 bits is signed."""
    return fields ^ 0x80 if bits == 8 else fields


@functools.lru_cache(8)
def _arrange(index: bytes, dtype: torch.dtype, groups: int) -> Columns | int:
    """Or the first group that the index names and that does not exist."""
    group_of = torch.frombuffer(bytearray(index), dtype=dtype).long()
    strays = group_of[(group_of < 0) | (group_of >= groups)]
    return int(strays[0]) if strays.numel() else arrange_by_index(group_of, groups)


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in zip(shape, wanted, strict=True))
