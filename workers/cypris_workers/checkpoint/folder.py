"""A checkpoint in the Hugging Face layout: config.json, tokenizer files, and safetensors, .bin or .pt weights."""

import glob
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import LastWeights, Naming, Shapes, Weights
from cypris_workers.checkpoint.json_files import read_json, section
from cypris_workers.checkpoint.repository import SMALL_FILES, TOKENIZER_FILES, Repository, matches
from cypris_workers.checkpoint.sources import Source
from cypris_workers.checkpoint.stored import FLOAT_TYPES, Stored
from cypris_workers.checkpoint.tensor_files import list_tensors
from cypris_workers.checkpoint.text import read_text_interface
from cypris_workers.formats.detect import check_settings, gather_layers

USUAL_NAMES = {".safetensors": "model", ".bin": "pytorch_model", ".pt": "model"}
SUFFIXES = {"safetensors": (".safetensors",), "pt": (".pt", ".bin")}  # By --load-format. Otherwise, all.
NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "trainer_state", "adapter_model")
OTHER_LAYOUTS = ("consolidated",)  # Meta's and Mistral's own copies, whose tensors have other names.
SIDE_FILES = ("quant_config.json", "quantize_config.json")

log = logging.getLogger(__name__)


class Folder:
    def __init__(
        self, repository: Repository, load_format: str, config_name: str = "config.json", *, with_tokenizer: bool = True
    ) -> None:
        self._repository = repository
        self._suffixes = SUFFIXES.get(load_format, tuple(USUAL_NAMES))
        self.folder = repository.fetch(SMALL_FILES, unwanted=[] if with_tokenizer else TOKENIZER_FILES)
        self.config_path = self.folder / config_name
        self.config = read_json(self.config_path)
        check_settings(section(self.config, "quantization_config"))
        self._last = LastWeights()

    def sources(self, shapes: Shapes, naming: Naming) -> dict[str, Source]:
        return {name: naming.source(name, shape, self.stored) for name, shape in shapes.items()}

    def weights(self, shapes: Shapes, projections: Collection[str]) -> Weights:
        return self._last.get(shapes, lambda: self.weights_among(self.stored, shapes))

    def weights_among(self, keys: Collection[str], shapes: Shapes) -> Weights:
        stored = {key: self.stored[key] for key in keys}
        if all(tensor.dtype in FLOAT_TYPES for tensor in stored.values()):
            return dict(stored)  # A quantizer may have left its side files, but they describe other weights.
        check_settings(self.quantization)
        return gather_layers(stored, shapes, self.quantization)

    @cached_property
    def stored(self) -> dict[str, Stored]:
        return _merge([list_tensors(path) for path in self._weight_files()])

    @cached_property
    def quantization(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for name in SIDE_FILES:
            settings |= read_json(self.folder / name, required=False)
        return settings | (section(self.config, "quantization_config") or section(self.config, "compression_config"))

    def text(self, options: ModelConfig, vocab_size: int) -> TextInterface:
        return read_text_interface(options, self._repository, self.folder, vocab_size)

    def _weight_files(self) -> list[Path]:
        for suffix in self._suffixes:
            if paths := self._indexed_files(USUAL_NAMES[suffix] + suffix) or self._loose_files(suffix):
                return paths
        left = " that --ignore-patterns leaves" if self._repository.ignored else ""
        raise StartupError(f"{self._repository.name} has no weights: no {' or '.join(self._suffixes)} file{left}")

    def _indexed_files(self, whole: str) -> list[Path]:
        index = self.folder / f"{whole}.index.json"
        if not (shards := read_json(index, required=False).get("weight_map")):
            return []
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise StartupError(f"the weight_map of {index} does not map tensors to files")
        names = sorted(set(shards.values()))
        if any(matches(name, self._repository.ignored) for name in names):
            return []
        folder = self._repository.fetch([glob.escape(name) for name in names])
        absent = [name for name in names if not os.path.exists(folder / name)]  # Also if no file can be named so.
        # An index is often left behind when shards are merged into one file, or converted.
        if absent == names and any(map(self._loose_files, self._suffixes)):
            return []
        if absent:
            lost = min(key for key, name in shards.items() if name == absent[0])
            raise StartupError(f"{folder / absent[0]} is listed in the checkpoint's index for {lost}, but is not there")
        return [folder / name for name in names]

    def _loose_files(self, suffix: str) -> list[Path]:
        unwanted = [*self._repository.ignored, *(f"{start}*" for start in (".", *NOT_WEIGHTS, *OTHER_LAYOUTS))]
        for stem in self._stems(suffix):
            paths = self._repository.fetch([stem + suffix], unwanted).glob(stem + suffix)
            if weights := sorted(path for path in paths if not matches(path.name, unwanted)):
                return weights
        return []

    def _stems(self, suffix: str) -> Iterator[str]:
        yield USUAL_NAMES[suffix]
        with suppress(StartupError):  # A broken side file is reported if the weights turn out to need it.
            if isinstance(named := self.quantization.get("model_file_base_name"), str):
                yield glob.escape(Path(named).name)
        yield "*"


def _merge(files: list[dict[str, Stored]]) -> dict[str, Stored]:
    """AutoGPTQ leaves a Marlin copy of the whole model beside the original, so files of that form come last."""
    stored: dict[str, Stored] = {}
    for tensors in sorted(files, key=_is_marlin):
        if not (shared := stored.keys() & tensors.keys()):
            stored |= tensors
            continue
        first, second = stored[key := min(shared)].path.name, tensors[key].path.name
        if not _is_marlin(tensors) or _is_marlin(stored):
            raise StartupError(f"{key} is in both {first} and {second}: keep one set of weights in the folder")
        log.info("Skipping %s, which repeats %s in Marlin's form.", second, first)
    return stored


def _is_marlin(tensors: dict[str, Stored]) -> bool:
    return any(key.endswith(".B") for key in tensors)
