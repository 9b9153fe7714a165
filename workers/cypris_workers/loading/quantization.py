"""--quantization and the config's label: what they add to the tensors, and the log's word on the outcome."""

from collections import Counter

import torch
from torch import nn

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.gguf import Gguf
from cypris_workers.checkpoint.sources import Weight
from cypris_workers.checkpoint.stored import Stored, some, type_name
from cypris_workers.formats.detect import METHODS, QUANTIZERS
from cypris_workers.formats.layer import Layer
from cypris_workers.layers.parameters import checkpoint_tensors
from cypris_workers.loading.banks import Bank, Matched, form_of
from cypris_workers.loading.matching import Whole
from cypris_workers.remarks import remarks


def check_drawable(checkpoint: Checkpoint, options: ModelConfig) -> None:
    legacy = checkpoint.config.get("compression_config")  # Without groups, it describes sparsity alone.
    is_compressed = isinstance(legacy, dict) and legacy.get("config_groups")
    if _hint_of(options) or checkpoint.config.get("quantization_config") or is_compressed:
        raise StartupError(
            "--load-format dummy draws only unquantized weights: `cypris bench` writes random quantized ones"
        )


def apply_hint(weights: Matched, whole: Whole, checkpoint: Checkpoint, options: ModelConfig) -> Matched:
    """Quantizes the layers of an unquantized checkpoint, if the hint is a format that needs no calibration."""
    hint = _hint_of(options)
    if hint in QUANTIZERS and not _format_names(weights):
        weights = weights | {name: _quantized(weights[name], hint) for name in whole.projections()}
    _log_hints(weights, hint, checkpoint)
    return weights


def log_weights(title: str, model: nn.Module, weights: Matched, dtype: torch.dtype) -> None:
    if remarks.disabled:  # A plan opens every rank in turn, and each would walk all its tensors.
        return
    sizes: Counter[str] = Counter()
    for name, target in checkpoint_tensors(model):
        sizes[form.name if (form := form_of(weights.get(name))) else type_name(dtype)] += target.nbytes
    remarks.info("%s: %s.", title, ", ".join(f"{_size(size)} of {name}" for name, size in sizes.most_common()))


def _hint_of(options: ModelConfig) -> str | None:
    if options.quantization != "none":
        return options.quantization
    return "bitsandbytes" if options.load_format == "bitsandbytes" else None


def _quantized(weight: Weight | Bank, method: str) -> Weight | Bank:
    def quantize(plain: Weight) -> Weight:
        assert isinstance(plain, Stored)
        return QUANTIZERS[method](Layer(plain.key, plain.shape[0], plain.shape[1], {}, {}), plain)

    return weight.changed(quantize) if isinstance(weight, Bank) else quantize(weight)


def _log_hints(weights: Matched, hint: str | None, checkpoint: Checkpoint) -> None:
    names, settings = _format_names(weights), checkpoint.config.get("quantization_config") or {}
    found = " and ".join(names) or "not quantized"

    def fits(method: str) -> bool:
        return isinstance(checkpoint, Gguf) if method == "gguf" else any(METHODS[method] in name for name in names)

    if hint and not names and not fits(hint):
        message = "Ignoring --quantization %s: the weights are %s, and only %s are made at load."
        remarks.warning(message, hint, found, " and ".join(QUANTIZERS))
    elif hint:
        outcome = "agree" if fits(hint) else "differ"
        remarks.info("--quantization %s is a hint, and the tensors decide. They %s: they are %s.", hint, outcome, found)
    is_marlin = settings.get("is_marlin_format") or settings.get("checkpoint_format") == "marlin"
    if (label := "marlin" if is_marlin else str(settings.get("quant_method"))) in METHODS and not fits(label):
        remarks.info("The config says %s, but the tensors decide: they are %s.", label, found)
    if mixed := [name for name, weight in weights.items() if isinstance(weight, Bank) and weight.is_mixed]:
        remarks.warning(
            "The experts of %s differ in their formats, so they are unpacked and take more memory.", some(mixed)
        )


def _format_names(weights: Matched) -> list[str]:
    return sorted({form.name for form in map(form_of, weights.values()) if form})


def _size(count: int) -> str:
    unit = min(3, max(1, (count.bit_length() - 1) // 10))
    return f"{count / 1024**unit:.1f} {'KMG'[unit - 1]}iB"
