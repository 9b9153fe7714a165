"""Lists the tensors of a safetensors file or of one that torch.save wrote, without reading them."""

import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import torch
from torch import Tensor

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.bounds import Count
from cypris_workers.checkpoint.stored import Stored, map_tensor

Handle = TypeVar("Handle")

LONGEST_HEADER = 10**8
MOST_ELEMENTS = 2**56
DTYPES = {
    "BOOL": torch.bool,
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[Count, Count]


def list_tensors(path: Path) -> dict[str, Stored]:
    return list_tensors_as(map_tensor, path, LONGEST_HEADER)


def list_tensors_as(handle: Callable[..., Handle], path: Path, longest_header: int) -> dict[str, Handle]:
    """`handle` takes the arguments of `map_tensor`."""
    try:
        return (_list_safetensors if path.suffix == ".safetensors" else _list_pickled)(handle, path, longest_header)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def _list_safetensors(handle: Callable[..., Handle], path: Path, longest_header: int) -> dict[str, Handle]:
    """The library would refuse a file that is cut short without saying which tensor is lost."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if longest_header < length < path.stat().st_size:
            raise _too_long(path, longest_header)
        header = file.read(length) if length <= longest_header else b""
    try:
        fields = msgspec.json.decode(header, type=dict[str, object])
        fields.pop("__metadata__", None)
        entries = msgspec.convert(fields, dict[str, Entry])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StartupError(f"{path} is cut short or is not a safetensors file: {error}") from None
    stored, size = {}, path.stat().st_size
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in DTYPES:
            raise StartupError(f"{key} in {path.name} has the type {entry.dtype}, which is not supported")
        dtype, (start, end) = DTYPES[entry.dtype], entry.data_offsets
        if end - start != math.prod(entry.shape) * dtype.itemsize:
            raise StartupError(f"{key} in {path.name} has {end - start} bytes, which do not fit its shape and type")
        if start == end and math.prod(filter(None, entry.shape)) > MOST_ELEMENTS:
            raise StartupError(f"{key} in {path.name} has a shape that no tensor can have")
        stored[key] = handle(path, key, entry.shape, dtype, 8 + length + start, file_size=size)
    return stored


def _list_pickled(handle: Callable[..., Handle], path: Path, longest_header: int) -> dict[str, Handle]:
    """torch maps the whole file for as long as any tensor lives, so only the tensors' places are kept."""
    tensors = _unpickle(path, longest_header)
    origin = _origin_of_mapping(next((tensor.data_ptr() for tensor in tensors.values() if tensor.numel()), 0))
    return {
        key: handle(path, key, tuple(tensor.shape), tensor.dtype, tensor.data_ptr() - origin, tensor.stride())
        for key, tensor in tensors.items()
    }


def _unpickle(path: Path, longest_header: int) -> dict[str, Tensor]:
    try:
        if not zipfile.is_zipfile(path):
            raise StartupError(f"{path} is cut short, or is not a file that torch.save has written since torch 1.6")
        with zipfile.ZipFile(path) as archive:
            if any(each.file_size > longest_header for each in archive.infolist() if each.filename.endswith(".pkl")):
                raise _too_long(path, longest_header)
        with warnings.catch_warnings(action="ignore"):
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except StartupError:
        raise
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        what = f"code ({named[1]})" if named else "more than tensors"
        raise StartupError(f"{path} holds {what}, and loading it could run anything: save it as safetensors") from None
    except Exception as error:  # A damaged pickle fails in any way.
        raise StartupError(f"{path} is damaged: {str(error).partition(chr(10))[0]}") from None
    for wrapper in ("state_dict", "model"):
        if isinstance(contents, dict) and isinstance(contents.get(wrapper), dict):
            contents = contents[wrapper]
    if not isinstance(contents, dict):
        raise StartupError(f"{path} does not hold tensors by name")
    for key, value in contents.items():
        if not (isinstance(key, str) and isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided):
            raise StartupError(f"{key} in {path.name} is not a dense tensor")
    return contents


def _too_long(path: Path, longest_header: int) -> StartupError:
    return StartupError(f"the header of {path} is larger than the limit of {longest_header} bytes")


def _origin_of_mapping(address: int) -> int:
    """The address of the first byte of the file that is mapped at `address`."""
    for span, _, offset, *_ in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return start - int(offset, 16)
    return 0
