"""Opens a model without allocating it, describes it, and loads it once the core has found that it fits."""

from dataclasses import replace

import torch
from torch import Tensor

from cypris_kernels.packed.layout import Packed
from cypris_proto.config import ModelConfig
from cypris_proto.description import LayerGroup, ModelDescription
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Checkpoint, Shapes, Weights
from cypris_workers.checkpoint.files import Repository
from cypris_workers.checkpoint.folder import SUFFIXES, Folder
from cypris_workers.checkpoint.gguf import Gguf, find_gguf
from cypris_workers.checkpoint.stored import Stored, type_name
from cypris_workers.checkpoint.weights import check_tensors, draw_tensors, load_tensors
from cypris_workers.device import choose_device, choose_dtype, describe_device
from cypris_workers.formats.hints import hint_of, log_hints, log_weights, quantize_plain
from cypris_workers.formats.quantized import Quantized
from cypris_workers.layers.parameters import checkpoint_tensors, matrices, place
from cypris_workers.models.config import parse_config
from cypris_workers.models.llama import CausalLM
from cypris_workers.runner.kv_store import group_layers
from cypris_workers.runner.memory import memory_needs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Loader:
    def __init__(self, options: ModelConfig) -> None:
        self._options = options
        self._checkpoint = _open_checkpoint(options)
        self.config = parse_config(self._checkpoint.config, options)
        self.device = choose_device(options)
        self._model = CausalLM(self.config)
        self._weights = self._read_headers()
        self.dtype = choose_dtype(options, self._own_dtype(), self.device)
        self._place(torch.device("meta"))
        log_weights(self._model, self._weights, self.dtype)

    def describe(self) -> ModelDescription:
        resident: list[Tensor | Packed] = [*self._model.parameters(), *matrices(self._model)]
        weight_bytes = sum(weight.nbytes for weight in resident)
        return ModelDescription(
            architecture=self.config.architecture,
            dtype=type_name(self.dtype),
            default_length=self.config.rotary.default_length,
            longest_length=self.config.rotary.longest_length,
            layer_groups=[LayerGroup(self.config.windows[layers[0]]) for layers in group_layers(self.config.windows)],
            text=self._checkpoint.text(self._options, self.config.vocab_size),
            device=describe_device(self.device),
            memory=memory_needs(self.config, weight_bytes, self.dtype, self.device),
        )

    def allocate(self) -> CausalLM:
        """The model on its device. It can run, but computes noise until `fill` has returned."""
        self._place(self.device)
        return self._model

    def fill(self) -> None:
        if self._options.load_format == "dummy":
            draw_tensors(self._model, self._options.seed or 0)
        else:
            load_tensors(self._model, self._weights)
            torch.cuda.empty_cache()  # What unpacking used.

    def _read_headers(self) -> Weights:
        """One source for each of the model's tensors, unless they are to be drawn."""
        hint, is_gguf = hint_of(self._options), isinstance(self._checkpoint, Gguf)
        settings = self._checkpoint.config.get("quantization_config") or {}
        if self._options.load_format == "dummy":
            if hint or settings:
                raise StartupError(
                    "--load-format dummy draws only unquantized weights: `cypris bench` writes random quantized ones"
                )
            return {}
        weights = quantize_plain(self._match_weights(), hint, spared=(EMBEDDING, HEAD))
        log_hints(weights, hint, settings, is_gguf=is_gguf)
        return weights

    def _match_weights(self) -> Weights:
        shapes = _shapes(self._model)
        weights = self._checkpoint.weights({HEAD: shapes[EMBEDDING], **shapes})
        if self.config.tied_head and not _tie_head(weights):
            self.config = replace(self.config, tied_head=False)
            self._model = CausalLM(self.config)
            shapes = _shapes(self._model)
        check_tensors(shapes, weights)
        return {name: weights[name] for name in shapes}

    def _own_dtype(self) -> str | None:
        """Quantizers often keep the config's float32 while they save 16 bits."""
        embedding = self._weights.get(EMBEDDING)
        if self.config.dtype in (None, "float32") and isinstance(embedding, Stored) and self._quantized():
            return type_name(embedding.dtype)
        return self.config.dtype

    def _quantized(self) -> dict[str, Quantized]:
        return {name: weight for name, weight in self._weights.items() if isinstance(weight, Quantized)}

    def _place(self, device: torch.device) -> None:
        place(self._model, self._quantized(), self.dtype, device)


def _open_checkpoint(options: ModelConfig) -> Checkpoint:
    repository = Repository(options.model, options.revision, options.download_dir)
    preferred = "gguf" in (options.load_format, options.quantization)
    if options.load_format not in (*SUFFIXES, "dummy") and (gguf := find_gguf(repository, preferred=preferred)):
        return gguf
    if options.load_format == "gguf":
        raise StartupError(f"--load-format gguf, but {options.model} has no GGUF file")
    return Folder(repository, options.load_format)


def _shapes(model: CausalLM) -> Shapes:
    """Before the model is placed, when all of it is plain."""
    return {name: tuple(target.shape) for name, target in checkpoint_tensors(model) if isinstance(target, Tensor)}


def _tie_head(weights: Weights) -> bool:
    """A tied table may be saved under either name, or both. Two different tables are not tied, whatever the label."""
    head, embedding = weights.get(HEAD), weights.get(EMBEDDING)
    if head and embedding:
        if not (isinstance(head, Stored) and isinstance(embedding, Stored)):
            return False
        if not torch.equal(head.read(), embedding.read()):
            return False
    if head:
        weights[EMBEDDING] = weights.pop(HEAD)
    return True
