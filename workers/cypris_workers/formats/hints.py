"""--quantization and the config's label: what they add to the tensors, and the log's word on the outcome."""

import logging
from collections import Counter

import torch
from torch import nn

from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.banks import Bank, Matched, form_of
from cypris_workers.checkpoint.sources import Weight
from cypris_workers.checkpoint.stored import Stored, some, type_name
from cypris_workers.formats.detect import METHODS, QUANTIZERS
from cypris_workers.formats.layer import Layer, Settings
from cypris_workers.layers.parameters import checkpoint_tensors

log = logging.getLogger(__name__)


def hint_of(options: ModelConfig) -> str | None:
    if options.quantization != "none":
        return options.quantization
    return "bitsandbytes" if options.load_format == "bitsandbytes" else None


def quantize_plain(weights: Matched, hint: str | None, spared: tuple[str, ...]) -> Matched:
    """Quantizes the matrices of an unquantized checkpoint, if the hint is a format that needs no calibration."""
    if hint not in QUANTIZERS or _format_names(weights):
        return weights

    def quantize(weight: Weight) -> Weight:
        assert isinstance(weight, Stored)
        return QUANTIZERS[hint](Layer(weight.key, weight.shape[0], weight.shape[1], {}, {}), weight)

    return weights | {
        name: weight.changed(quantize) if isinstance(weight, Bank) else quantize(weight)
        for name, weight in weights.items()
        if name not in spared
    }


def log_hints(weights: Matched, hint: str | None, settings: Settings, *, is_gguf: bool) -> None:
    names = _format_names(weights)
    found = " and ".join(names) or "not quantized"

    def fits(method: str) -> bool:
        return is_gguf if method == "gguf" else any(METHODS[method] in name for name in names)

    if hint and not names and not fits(hint):
        made = " and ".join(QUANTIZERS)
        log.warning("Ignoring --quantization %s: the weights are %s, and only %s are made at load.", hint, found, made)
    elif hint:
        outcome = "agree" if fits(hint) else "differ"
        log.info("--quantization %s is a hint, and the tensors decide. They %s: they are %s.", hint, outcome, found)
    is_marlin = settings.get("is_marlin_format") or settings.get("checkpoint_format") == "marlin"
    if (label := "marlin" if is_marlin else str(settings.get("quant_method"))) in METHODS and not fits(label):
        log.info("The config says %s, but the tensors decide: they are %s.", label, found)
    if mixed := [name for name, weight in weights.items() if isinstance(weight, Bank) and weight.is_mixed]:
        log.warning(
            "The experts of %s differ in their formats, so they are unpacked and take more memory.", some(mixed)
        )


def log_weights(title: str, model: nn.Module, weights: Matched, dtype: torch.dtype) -> None:
    sizes: Counter[str] = Counter()
    for name, target in checkpoint_tensors(model):
        sizes[form.name if (form := form_of(weights.get(name))) else type_name(dtype)] += target.nbytes
    log.info("%s: %s.", title, ", ".join(f"{_size(size)} of {name}" for name, size in sizes.most_common()))


def _format_names(weights: Matched) -> list[str]:
    return sorted({form.name for form in map(form_of, weights.values()) if form})


def _size(count: int) -> str:
    unit = min(3, max(1, (count.bit_length() - 1) // 10))
    return f"{count / 1024**unit:.1f} {'KMG'[unit - 1]}iB"
