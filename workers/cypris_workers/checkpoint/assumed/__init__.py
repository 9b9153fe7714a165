"""A checkpoint of which only the config is known. Its tensors are those that its quantizer would have written."""

import re
from collections.abc import Collection

import torch

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface
from cypris_workers.checkpoint.assumed.methods import ENDS, choose_method, stack_parts
from cypris_workers.checkpoint.assumed.tensors import filled, stand_in
from cypris_workers.checkpoint.base import LastWeights, Naming, Shapes, Weights
from cypris_workers.checkpoint.folder import Folder
from cypris_workers.checkpoint.sources import Source
from cypris_workers.checkpoint.stored import NAMED_TYPES
from cypris_workers.formats.detect import check_settings, gather_layers
from cypris_workers.formats.layer import Layer

HEAD = "lm_head.weight"
ONE_EXPERT = re.compile(r"experts[\\.]+[\d(\[]")  # In a name or a pattern.


class Assumed:
    """It can be described but not loaded: the formats read these tensors as they would a file's."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.config, self.folder = folder.config, folder.folder
        self._last = LastWeights()

    def sources(self, shapes: Shapes, naming: Naming) -> dict[str, Source]:
        """A layer's first expert stands for all, unless the settings tell some apart."""
        sources = {name: naming.source(name, shape, ()) for name, shape in shapes.items()}
        if ONE_EXPERT.search(str(self._folder.quantization)):
            return sources
        return {name: source._replace(experts=min(source.experts, 1)) for name, source in sources.items()}

    def weights(self, shapes: Shapes, projections: Collection[str]) -> Weights:
        return self._last.get(shapes, lambda: self._assume(shapes, projections))

    def text(self, options: ModelConfig, vocab_size: int) -> TextInterface:
        return self._folder.text(options, vocab_size)

    def _assume(self, shapes: Shapes, projections: Collection[str]) -> Weights:
        settings = self._folder.quantization
        check_settings(settings)
        method, stored = choose_method(settings), {}
        dtype = self._dtype(is_quantized=method is not None)
        for name, shape in shapes.items():
            if name.endswith(HEAD) and self.config.get("tie_word_embeddings"):
                continue
            module, _, kind = name.rpartition(".")
            parts = stack_parts(settings, kind, shape) if len(shape) == 3 else None
            if method and len(shape) == 2 and (name in projections or module.endswith(ENDS)):
                parts = method(Layer(module, shape[0], shape[1], settings, {}), dtype)
            for suffix, part in (parts or {kind: filled(shape, dtype)}).items():
                stored[f"{module}.{suffix}"] = stand_in(self._folder.config_path, f"{module}.{suffix}", part)
        return gather_layers(stored, shapes, settings)

    def _dtype(self, *, is_quantized: bool) -> torch.dtype:
        """Quantizers save 16 bits even under a config that says float32."""
        dtype = NAMED_TYPES.get(str(self.config.get("dtype") or self.config.get("torch_dtype")), torch.float32)
        return torch.float16 if is_quantized and dtype == torch.float32 else dtype
