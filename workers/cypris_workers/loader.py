"""Opens a model without allocating it, describes it, and loads it once the core has found that it fits."""

from dataclasses import replace

import torch

from cypris_proto.config import ModelConfig
from cypris_proto.description import LayerGroup, ModelDescription
from cypris_workers.checkpoint.files import SMALL_FILES, Repository, read_json
from cypris_workers.checkpoint.text import read_text_interface
from cypris_workers.checkpoint.weights import Stored, check_tensors, draw_tensors, index_tensors, load_tensors
from cypris_workers.device import choose_device, choose_dtype, describe_device
from cypris_workers.layers.parameters import place
from cypris_workers.models.config import DecoderConfig, parse_config
from cypris_workers.models.llama import CausalLM
from cypris_workers.runner.kv_store import group_layers
from cypris_workers.runner.memory import memory_needs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Loader:
    def __init__(self, options: ModelConfig) -> None:
        self._options = options
        self._repository = Repository(options.model, options.revision, options.download_dir)
        self._folder = self._repository.fetch(SMALL_FILES)
        self.config = parse_config(read_json(self._folder / "config.json"), options)
        self.device = choose_device(options)
        self.dtype = choose_dtype(options, self.config.dtype, self.device)
        self._stored = None if options.load_format == "dummy" else index_tensors(self._repository, self._folder)
        if self._stored is not None and self.config.tied_head:
            self.config = _settle_tied_head(self.config, self._stored)
        self._model = CausalLM(self.config).to(self.dtype)
        if self._stored is not None:
            check_tensors(self._model, self._stored)

    def describe(self) -> ModelDescription:
        weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        return ModelDescription(
            architecture=self.config.architecture,
            dtype=str(self.dtype).removeprefix("torch."),
            default_length=self.config.rotary.default_length,
            longest_length=self.config.rotary.longest_length,
            layer_groups=[LayerGroup(self.config.windows[layers[0]]) for layers in group_layers(self.config.windows)],
            text=read_text_interface(self._options, self._repository, self._folder, self.config.vocab_size),
            device=describe_device(self.device),
            memory=memory_needs(self.config, weight_bytes, self.dtype, self.device),
        )

    def allocate(self) -> CausalLM:
        """The model on its device. It can run, but computes noise until `fill` has returned."""
        place(self._model, self.device)
        return self._model

    def fill(self) -> None:
        if self._stored is None:
            draw_tensors(self._model, self._options.seed or 0)
        else:
            load_tensors(self._model, self._stored)


def _settle_tied_head(config: DecoderConfig, stored: dict[str, Stored]) -> DecoderConfig:
    """A tied table may be saved under either name, or both. Two different tables are not tied, whatever the label."""
    if HEAD in stored and EMBEDDING in stored and not torch.equal(stored[HEAD].read(), stored[EMBEDDING].read()):
        return replace(config, tied_head=False)
    if HEAD in stored:
        stored[EMBEDDING] = stored.pop(HEAD)
    return config
