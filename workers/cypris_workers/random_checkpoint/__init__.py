"""Writes a seeded random checkpoint with a real model's shape, for timing without a download.

The files follow the Hugging Face or the GGUF layout, so any server loads them as it would the real model. Its
text is noise: use it for speed and for logit comparisons, never for quality.
"""

import json
from pathlib import Path

import torch

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.json_files import read_json
from cypris_workers.random_checkpoint.safetensors_files import describe_format, write_safetensors
from cypris_workers.random_checkpoint.shapes import SHAPES
from cypris_workers.random_checkpoint.tokenizer import write_tokenizer

__all__ = ["write_checkpoint", "write_tokenizer"]

GGUF_FORMATS = ("q8_0", "q4_k_m")
MARK = "random_weights"  # In config.json. Only a folder with it is ever overwritten.
WEIGHT_FILES = ("model-?????.safetensors", "model.safetensors.index.json", "model.gguf")


def write_checkpoint(shape: str, folder: Path, weight_format: str) -> None:
    if shape not in SHAPES:
        raise StartupError(f"there is no shape {shape!r}: choose from {', '.join(SHAPES)}")
    torch.manual_seed(0)
    config = SHAPES[shape]
    if weight_format in GGUF_FORMATS:
        from cypris_workers.random_checkpoint.gguf_file import write_gguf  # Only these formats need its library.

        _claim(folder, {})
        write_gguf(shape, config, folder / "model.gguf", weight_format)
    else:
        config = config | describe_format(weight_format)
        _claim(folder, config)
        write_safetensors(shape, config, folder, weight_format)
        write_tokenizer(folder, config["vocab_size"])


def _claim(folder: Path, config: dict[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not read_json(folder / "config.json", required=False).get(MARK):
        raise StartupError(f"{folder} holds other files: name a new or empty folder")
    for path in [path for pattern in WEIGHT_FILES for path in folder.glob(pattern)]:
        path.unlink()  # Those of another format would be loaded in place of the new ones.
    (folder / "config.json").write_text(json.dumps({**config, MARK: True}, indent=2))
