"""A checkpoint in the Hugging Face layout: config.json, tokenizer files, and safetensors, .bin or .pt weights."""

import glob
import logging
from pathlib import Path
from typing import Any

from cypris_proto.config import ModelConfig
from cypris_proto.description import TextInterface
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.base import Shapes, Weights
from cypris_workers.checkpoint.files import SMALL_FILES, Repository, read_json
from cypris_workers.checkpoint.stored import Stored
from cypris_workers.checkpoint.tensor_files import list_tensors
from cypris_workers.checkpoint.text import read_text_interface
from cypris_workers.formats.detect import check_settings, gather_layers

USUAL_NAMES = {".safetensors": "model", ".bin": "pytorch_model", ".pt": "model"}
SUFFIXES = {"safetensors": (".safetensors",), "pt": (".pt", ".bin")}  # By --load-format. Otherwise, all.
NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "trainer_state", "adapter_model")
SIDE_FILES = ("quant_config.json", "quantize_config.json")

log = logging.getLogger(__name__)


class Folder:
    def __init__(self, repository: Repository, load_format: str) -> None:
        self._repository = repository
        self._suffixes = SUFFIXES.get(load_format, tuple(USUAL_NAMES))
        self._folder = repository.fetch(SMALL_FILES)
        config = read_json(self._folder / "config.json")
        self._quantization = _gather_quantization(self._folder, config)
        check_settings(self._quantization)
        self.config = config | {"quantization_config": self._quantization}

    def weights(self, shapes: Shapes) -> Weights:
        return gather_layers(_merge([list_tensors(path) for path in self._weight_files()]), shapes, self._quantization)

    def text(self, options: ModelConfig, vocab_size: int) -> TextInterface:
        return read_text_interface(options, self._repository, self._folder, vocab_size)

    def _weight_files(self) -> list[Path]:
        for suffix in self._suffixes:
            if paths := self._indexed_files(USUAL_NAMES[suffix] + suffix) or self._loose_files(suffix):
                return paths
        raise StartupError(f"{self._repository.name} has no weights: no {' or '.join(self._suffixes)} file")

    def _indexed_files(self, whole: str) -> list[Path]:
        index = self._folder / f"{whole}.index.json"
        if not (shards := read_json(index, required=False).get("weight_map")):
            return []
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise StartupError(f"the weight_map of {index} does not map tensors to files")
        names = sorted(set(shards.values()))
        folder = self._repository.fetch(names)
        absent = [name for name in names if not (folder / name).exists()]
        # An index is often left behind when shards are merged into one file, or converted.
        if absent == names and any(map(self._loose_files, self._suffixes)):
            return []
        if absent:
            lost = min(key for key, name in shards.items() if name == absent[0])
            raise StartupError(f"{folder / absent[0]} is listed in the checkpoint's index for {lost}, but is not there")
        return [folder / name for name in names]

    def _loose_files(self, suffix: str) -> list[Path]:
        named = self._quantization.get("model_file_base_name")
        for stem in (USUAL_NAMES[suffix], *([glob.escape(Path(named).name)] if isinstance(named, str) else []), "*"):
            paths = self._repository.fetch([stem + suffix]).glob(stem + suffix)
            if weights := sorted(path for path in paths if not path.name.startswith((".", *NOT_WEIGHTS))):
                return weights
        return []


def _gather_quantization(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in SIDE_FILES:
        settings |= read_json(folder / name, required=False)
    own = config.get("quantization_config") or config.get("compression_config") or {}
    if not isinstance(own, dict):
        raise StartupError("the quantization_config of config.json is not a JSON object")
    return settings | own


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
