"""Writes seeded random LoRA adapters, as PEFT saves them, for the shapes of the benchmark's checkpoints."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from cypris_proto.errors import StartupError
from cypris_proto.launch import AdaptersLaunch
from cypris_proto.process import Parent, run_child
from cypris_workers.checkpoint.json_files import read_json
from cypris_workers.random_checkpoint.shapes import SHAPES, WEIGHT_STD, tensor_sizes

BASE = "random weights"  # In place of a model's name. Only a folder with it is ever overwritten.


def write_random_lora(shape: str, folder: Path, rank: int, seed: int) -> None:
    """On all projections but the experts'."""
    config_path = folder / "adapter_config.json"
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and read_json(config_path, required=False).get("base_model_name_or_path") != BASE:
        raise StartupError(f"{folder} holds other files: name a new or empty folder")
    layers = {
        name.removesuffix(".weight"): size
        for sizes in tensor_sizes(SHAPES[shape])
        for name, size in sizes.items()
        if name.endswith("_proj.weight") and ".experts." not in name
    }
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": BASE}
    targets = sorted({path.rpartition(".")[2] for path in layers})
    config_path.write_text(json.dumps(config | {"r": rank, "lora_alpha": rank, "target_modules": targets}, indent=2))
    noise = torch.Generator().manual_seed(seed)
    tensors = {
        f"base_model.model.{path}.lora_{half}.weight": (WEIGHT_STD * torch.randn(size, generator=noise)).bfloat16()
        for path, (outputs, inputs) in layers.items()
        for half, size in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")


def main(launch: AdaptersLaunch, parent: Parent) -> None:
    if launch.shape not in SHAPES:
        raise StartupError(f"there is no shape {launch.shape!r}: choose from {', '.join(SHAPES)}")
    for number in range(1, launch.count + 1):
        folder = Path(launch.folder) / f"lora-{number}"
        try:
            write_random_lora(launch.shape, folder, launch.rank, number)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot write to {folder}: {error}") from None
        print(f"{folder.name}={folder}", flush=True)


if __name__ == "__main__":
    run_child("writer", AdaptersLaunch, main)
