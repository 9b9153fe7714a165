"""For each quantization method, the tensors that it writes for a layer. None is a layer that it leaves plain."""

import json
from collections.abc import Callable
from typing import Literal, TypeVar

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.assumed.tensors import filled, of_bytes, packed_zeros, shuffled_groups
from cypris_workers.checkpoint.bounds import Positive
from cypris_workers.formats import mxfp4
from cypris_workers.formats.bitsandbytes import NF4, NF4_BLOCK, STATE
from cypris_workers.formats.compressed_tensors import find_scheme, matches_pattern
from cypris_workers.formats.detect import METHODS
from cypris_workers.formats.fields import words_for
from cypris_workers.formats.fp8 import FP8
from cypris_workers.formats.gptq import find_rule
from cypris_workers.formats.layer import Layer, Settings
from cypris_workers.formats.marlin import TILE_INPUTS

Keys = TypeVar("Keys", bound=Struct)
Parts = dict[str, Tensor] | None
Method = Callable[[Layer, torch.dtype], Parts]
Names = list[str] | None

ENDS = ("lm_head", "embed_tokens")  # A method sees these and the projections.


class Grouped(Struct, kw_only=True):
    group_size: int | None = 128  # Below 1, a row is one group.

    def group(self, layer: Layer) -> int:
        return self.group_size if self.group_size and self.group_size > 0 else layer.inputs

    def groups(self, layer: Layer) -> int:
        return -(-layer.inputs // self.group(layer))


class Gptq(Grouped, kw_only=True):
    bits: Literal[2, 3, 4, 8] = 4
    sym: bool = True
    desc_act: bool | None = False
    static_groups: bool | None = False
    lm_head: bool | None = False
    modules_in_block_to_quantize: list[list[str]] | None = None


class Awq(Grouped, kw_only=True):
    bits: Literal[4] = 4
    zero_point: bool = True
    modules_to_not_convert: Names = None


class Fp8(Struct):
    weight_block_size: tuple[Positive, Positive] | None = None
    ignored_layers: Names = None
    modules_to_not_convert: Names = None


class Bitsandbytes(Struct):
    load_in_8bit: bool = False
    llm_int8_skip_modules: Names = None


class CompressedWeights(Grouped, kw_only=True):
    num_bits: Literal[2, 3, 4, 5, 6, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | None = None
    actorder: str | bool | None = None


class Compressed(Struct):
    format: str | None = None
    ignore: Names = None
    weights: CompressedWeights | None = None
    input_activations: dict[str, object] | None = None


def choose_method(settings: Settings) -> Method | None:
    """Side files, and the configs of older tools, name no method: their keys tell it."""
    by_name: dict[str, Method] = {
        "GPTQ": _gptq,
        "Marlin": _gptq,
        "AWQ": _awq,
        "compressed-tensors": _compressed_tensors,
        "FP8": _fp8,
        "bitsandbytes": _bitsandbytes,
        "MXFP4": lambda layer, dtype: None,  # It takes only stacks of experts.
        "QQQ": _qqq,
        "SqueezeLLM": _squeezellm,
    }
    by_key = {"config_groups": _compressed_tensors, "w_bit": _awq, "wbits": _squeezellm, "bits": _gptq}
    by_key |= {"load_in_4bit": _bitsandbytes, "load_in_8bit": _bitsandbytes}
    if name := settings.get("quant_method"):
        return by_name[METHODS[name]]
    return next((method for key, method in by_key.items() if key in settings), None)


def stack_parts(settings: Settings, stack: str, shape: tuple[int, ...]) -> Parts:
    """For a tensor with three axes, which may hold a matrix of each expert."""
    if settings.get("quant_method") != "mxfp4" or not stack.endswith("_proj"):
        return None
    grid = *shape[:2], -(-shape[2] // mxfp4.BLOCK)
    return {
        f"{stack}_blocks": filled((*grid, mxfp4.BLOCK // 2), torch.uint8),
        f"{stack}_scales": filled(grid, torch.uint8),
    }


def _gptq(layer: Layer, dtype: torch.dtype) -> Parts:
    pattern, settings = find_rule(layer)
    keys = _read(settings, Gptq)
    chosen = [name for names in keys.modules_in_block_to_quantize or [] for name in names]
    is_chosen = _is_projection(layer) and (not chosen or _is_among(layer, chosen))
    if pattern.startswith("-:") or not (is_chosen or (layer.name.endswith("lm_head") and keys.lm_head)):
        return None
    scales = filled((keys.groups(layer), layer.rows), torch.float16)
    if settings.get("is_marlin_format") or "marlin" in map(settings.get, ("quant_method", "checkpoint_format")):
        return {"B": _tiles(layer), "s": scales}
    parts = {
        "qweight": filled((words_for(layer.inputs, keys.bits), layer.rows), torch.int32),
        "qzeros": packed_zeros(len(scales), layer.rows, keys.bits, keys.sym),
        "scales": scales,
    }
    if keys.desc_act and keys.static_groups:
        parts["g_idx"] = torch.arange(layer.inputs) // keys.group(layer)
    elif keys.desc_act:
        parts["g_idx"] = shuffled_groups(layer.inputs, keys.group(layer))
    return parts


def _awq(layer: Layer, dtype: torch.dtype) -> Parts:
    older = {"group_size": layer.settings.get("q_group_size", 128), "bits": layer.settings.get("w_bit", 4)}
    keys = _read({**older, **layer.settings}, Awq)
    if not _is_projection(layer) or any(name in layer.name for name in keys.modules_to_not_convert or []):
        return None
    return {
        "qweight": filled((layer.inputs, words_for(layer.rows, 4)), torch.int32),
        "qzeros": packed_zeros(keys.groups(layer), layer.rows, 4, not keys.zero_point),
        "scales": filled((keys.groups(layer), layer.rows), torch.float16),
    }


def _compressed_tensors(layer: Layer, dtype: torch.dtype) -> Parts:
    scheme = {name: value for name, value in find_scheme(layer).items() if value is not None}
    keys = _read({**layer.settings, **scheme}, Compressed)
    is_ignored = any(_is_same(name, layer.name) or matches_pattern(name, layer.name) for name in keys.ignore or [])
    if not (weights := keys.weights) or is_ignored or keys.format == "dense":
        return None
    grid = _grid(layer, weights.block_structure or (1, weights.group(layer)))
    parts = {"weight_scale": filled(grid, dtype)}
    if not weights.symmetric:
        parts["weight_zero_point"] = filled(grid, torch.int8, 1)
    if weights.actorder in ("group", "dynamic", True):
        parts["weight_g_idx"] = shuffled_groups(layer.inputs, weights.group(layer))
    packs_by_default = weights.type == "int" and not keys.input_activations
    if keys.format == "pack-quantized" or (keys.format in (None, "mixed-precision") and packs_by_default):
        return parts | {"weight_packed": filled((layer.rows, words_for(layer.inputs, weights.num_bits)), torch.int32)}
    return parts | {"weight": filled((layer.rows, layer.inputs), torch.int8 if weights.type == "int" else FP8)}


def _fp8(layer: Layer, dtype: torch.dtype) -> Parts:
    """In memory, one scale for the tensor takes as much as one for each output."""
    keys = _read(layer.settings, Fp8)
    if not _is_projection(layer) or _is_among(layer, keys.ignored_layers or keys.modules_to_not_convert or []):
        return None
    scales = filled(_grid(layer, keys.weight_block_size or (1, layer.inputs)), torch.float32)
    return {"weight": filled((layer.rows, layer.inputs), FP8), "weight_scale": scales}


def _bitsandbytes(layer: Layer, dtype: torch.dtype) -> Parts:
    """In memory, fp4 and double quantization take as much as plain nf4."""
    keys = _read(layer.settings, Bitsandbytes)
    skipped = ["lm_head"] if keys.llm_int8_skip_modules is None else keys.llm_int8_skip_modules
    if _is_among(layer, ["embed_tokens", *skipped]):
        return None
    if keys.load_in_8bit:
        return {"weight": filled((layer.rows, layer.inputs), torch.int8), "SCB": filled((layer.rows,), torch.float32)}
    count, state = layer.rows * layer.inputs, {"blocksize": NF4_BLOCK, "shape": [layer.rows, layer.inputs]}
    return {
        "weight": filled((-(-count // 2), 1), torch.uint8),
        "weight.absmax": filled((-(-count // NF4_BLOCK),), torch.float32),
        "weight.quant_map": torch.tensor(NF4),
        STATE + "nf4": of_bytes(json.dumps(state).encode()),
    }


def _qqq(layer: Layer, dtype: torch.dtype) -> Parts:
    if not _is_projection(layer):
        return None
    groups = _read(layer.settings, Grouped).groups(layer)
    return {
        "B": _tiles(layer),
        "s_channel": filled((1, layer.rows), torch.float32),
        "s_group": filled((groups if groups > 1 else 0, layer.rows), torch.float16),
    }


def _squeezellm(layer: Layer, dtype: torch.dtype) -> Parts:
    if not _is_projection(layer):
        return None
    codes = filled((words_for(layer.inputs, 4), layer.rows), torch.int32)
    return {"qweight": codes, "lookup_table": filled((layer.rows, 16), torch.float16)}


def _read(settings: Settings, keys: type[Keys]) -> Keys:
    try:
        return msgspec.convert(settings, keys, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"the quantization config is not valid: {error}") from None


def _is_projection(layer: Layer) -> bool:
    return not layer.name.endswith(ENDS)


def _is_same(listed: str, name: str) -> bool:
    """Beside a vision tower, the head has had several prefixes."""
    return listed == name or (listed.endswith("lm_head") and name.endswith("lm_head"))


def _is_among(layer: Layer, modules: list[str]) -> bool:
    return any(f".{module.strip('.')}." in f".{layer.name}." for module in modules)


def _grid(layer: Layer, block: tuple[int, int]) -> tuple[int, int]:
    return -(-layer.rows // block[0]), -(-layer.inputs // block[1])


def _tiles(layer: Layer) -> Tensor:
    return filled((layer.inputs // TILE_INPUTS, 2 * layer.rows), torch.int32)
