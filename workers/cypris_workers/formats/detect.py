"""Finds each layer's format from its tensors. The config only settles what they cannot show."""

import math
from collections.abc import Callable
from typing import Protocol

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Shapes, Weights
from cypris_workers.checkpoint.stored import FLOAT_TYPES, Stored
from cypris_workers.formats import awq, bitsandbytes, compressed_tensors, fp8, gptq, marlin, mxfp4, qqq, squeezellm
from cypris_workers.formats.layer import Layer, Settings
from cypris_workers.formats.quantized import Quantized


class Format(Protocol):
    def recognises(self, layer: Layer) -> bool:
        """True of a layer that lacks a tensor too, so that `describe` can name it."""

    def describe(self, layer: Layer) -> Quantized: ...


# Where two share a tensor's name, the more particular comes first.
FORMATS: tuple[Format, ...] = (squeezellm, awq, gptq, qqq, marlin, bitsandbytes, fp8, compressed_tensors)
# What a quant_method or --quantization expects to find: a word in the name of some layer's format.
METHODS = {
    "gptq": "GPTQ",
    "gptq_marlin": "GPTQ",
    "marlin": "Marlin",
    "awq": "AWQ",
    "awq_marlin": "AWQ",
    "compressed-tensors": "compressed-tensors",
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "fp8": "FP8",
    "fbgemm_fp8": "FP8",
    "bitsandbytes": "bitsandbytes",
    "mxfp4": "MXFP4",
    "qqq": "QQQ",
    "squeezellm": "SqueezeLLM",
}
PACKINGS = ("gptq", "gptq_v2", "marlin", "gemm", "qqq", "float8_e4m3fn")  # Others reuse their tensors' names.
QUANTIZERS: dict[str, Callable[[Layer, Stored], Quantized]] = {
    "fp8": fp8.quantize,
    "bitsandbytes": bitsandbytes.quantize,
}


def check_settings(settings: Settings) -> None:
    """Refuses what would look like a known format and mean something else, before any weights are downloaded."""
    method = settings.get("quant_method")
    if method and str(method) not in METHODS:
        raise StartupError(f"the quantization method {method} is not supported; these are: {', '.join(METHODS)}, GGUF")
    if rotation := settings.get("rotation"):  # Its tensors look ordinary, but expect rotated activations.
        raise StartupError(f"the checkpoint was quantized with a {rotation} rotation, which is not supported")
    if "config_groups" in settings or METHODS.get(str(method)) == "compressed-tensors":
        compressed_tensors.check_settings(settings)
        return
    # GPTQModel's own version may stand where AWQ's layout does.
    version = settings.get("version") if "awq" in str(method) or "w_bit" in settings else None
    for packing in (settings.get("checkpoint_format"), settings.get("format"), version):
        if packing and str(packing).lower() not in PACKINGS:
            raise StartupError(f"the {method or 'quantized'} checkpoint is packed as {packing}, which is not supported")


def gather_layers(stored: dict[str, Stored], shapes: Shapes, settings: Settings) -> Weights:
    """The tensors of each quantized layer become one matrix. All others stay as they are."""
    matrices: Weights = {}
    taken: set[str] = set()
    for name, shape in shapes.items():
        weight = stored.get(name)
        if len(shape) not in (2, 3) or (weight and weight.shape == shape and weight.dtype in FLOAT_TYPES):
            continue
        module, _, kind = name.rpartition(".")
        layer = Layer(module, math.prod(shape[:-1]), shape[-1], settings, stored, taken)
        matrix = _describe(layer, kind) if len(shape) == 2 else _describe_stack(layer, kind, shape[0])
        if matrix:
            matrices[name] = matrix
            if weight and name not in taken:
                raise StartupError(f"{weight} is a stray: the layer's weights are in {matrix.key}")
    return {name: tensor for name, tensor in stored.items() if name not in taken} | matrices


def _describe(layer: Layer, kind: str) -> Quantized | None:
    return next((each.describe(layer) for each in FORMATS if kind == "weight" and each.recognises(layer)), None)


def _describe_stack(layer: Layer, stack: str, count: int) -> Quantized | None:
    """The layer is the block that has the stacks, with the rows of all experts in this one."""
    if mxfp4.recognises(layer, stack):
        return mxfp4.describe(layer, stack, count)
    return fp8.describe_stack(layer, stack, count) if layer.has_any(f"{stack}_scale_inv") else None
