"""numpy's arrays, as they travel."""

import hashlib
from typing import Any

import numpy as np

from cypris_proto.images import Array, ArrayType, Image


def pack(arrays: dict[str, Any], features: int, floats: ArrayType, salt: str) -> Image:
    packed = {name: _pack(np.asarray(array), floats) for name, array in arrays.items()}
    layout = [(name, array.dtype, array.shape) for name, array in packed.items()]
    digest = hashlib.sha256(ascii((salt, features, layout)).encode())
    for array in packed.values():
        digest.update(array.data)
    return Image(digest.digest(), features, packed)


def _pack(array: np.ndarray, floats: ArrayType) -> Array:
    kinds: dict[str, ArrayType] = {"f": floats, "b": "bool"}
    dtype = kinds.get(array.dtype.kind, "int64")
    rounded = _bfloat16_bits(array) if dtype == "bfloat16" else np.ascontiguousarray(array, dtype)
    return Array(dtype, array.shape, rounded.reshape(-1).view(np.uint8).data)


def _bfloat16_bits(array: np.ndarray) -> np.ndarray:
    """To the nearest, and ties to even."""
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(np.uint16)
