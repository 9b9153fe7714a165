"""Random weights in the Hugging Face layout, a file to each layer."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from cypris_workers.progress import progress_bar
from cypris_workers.random_checkpoint.shapes import DEVICE, WEIGHT_STD, Config, tensor_sizes

Tensors = dict[str, Tensor]

GROUP = 128
FP8_SCHEME = {"num_bits": 8, "type": "float", "symmetric": True}
INT4_SCHEME = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}


def _compressed_tensors(packing: str, weights: Config, activations: Config | None) -> Config:
    group = {"targets": ["Linear"], "weights": {**weights, "dynamic": False}, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


QUANTIZATION: dict[str, Config] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "w4a16": _compressed_tensors("pack-quantized", INT4_SCHEME, None),
    "fp8": _compressed_tensors(
        "float-quantized", {**FP8_SCHEME, "strategy": "channel"}, {**FP8_SCHEME, "strategy": "token", "dynamic": True}
    ),
}


def describe_format(weight_format: str) -> Config:
    """What config.json says of it."""
    keys: Config = {"torch_dtype": "float16" if weight_format in ("gptq", "awq") else "bfloat16"}
    return keys | {"quantization_config": QUANTIZATION[weight_format]} if weight_format in QUANTIZATION else keys


def write_safetensors(title: str, config: Config, folder: Path, weight_format: str) -> None:
    dtype = getattr(torch, config["torch_dtype"])
    weight_map: dict[str, str] = {}
    with progress_bar(f"Writing {title}", config["num_hidden_layers"] + 1) as advance:
        for number, sizes in enumerate(tensor_sizes(config)):
            shard, file = {}, f"model-{number:05}.safetensors"
            for name, size in sizes.items():
                module, _, kind = name.rpartition(".")
                parts = _draw(kind, size, weight_format if module.endswith("_proj") else "bf16")
                for suffix, part in parts.items():
                    shard[f"{module}.{suffix}"] = (part.to(dtype) if part.dtype == torch.float32 else part).cpu()
            save_file(shard, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(shard, file)
            advance(1)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _draw(kind: str, size: tuple[int, ...], weight_format: str) -> Tensors:
    if kind == "bias":
        return {"bias": torch.randn(size) * WEIGHT_STD}
    if len(size) == 1:
        return {"weight": torch.ones(size)}
    return {"bf16": _plain, "fp8": _fp8, "gptq": _gptq, "awq": _awq, "w4a16": _w4a16}[weight_format](*size)


def _plain(rows: int, columns: int) -> Tensors:
    return {"weight": torch.randn(rows, columns, device=DEVICE) * WEIGHT_STD}


def _fp8(rows: int, columns: int) -> Tensors:
    weight = _plain(rows, columns)["weight"]
    scale = weight.abs().amax(1, keepdim=True) / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def _gptq(rows: int, columns: int) -> Tensors:
    # Codes 1..15 around the zero point 8 keep the weights' mean at zero.
    return {
        "qweight": _words(columns // 8, rows, range(1, 16)),
        "qzeros": torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": _scales(columns // GROUP, rows, code_std=4.3),
        "g_idx": (torch.arange(columns) // GROUP).to(torch.int32),
    }


def _awq(rows: int, columns: int) -> Tensors:
    return {
        "qweight": _words(columns, rows // 8, range(16)),
        "qzeros": _words(columns // GROUP, rows // 8, range(6, 10)),
        "scales": _scales(columns // GROUP, rows, code_std=4.7),
    }


def _w4a16(rows: int, columns: int) -> Tensors:
    return {
        "weight_packed": _words(rows, columns // 8, range(1, 16)),
        "weight_scale": _scales(rows, columns // GROUP, code_std=4.3),
        "weight_shape": torch.tensor([rows, columns]),
    }


def _words(height: int, width: int, codes: range) -> Tensor:
    """[height, width] int32, with a random code in each nibble."""
    nibbles = torch.randint(codes.start, codes.stop, (height, 8, width), device=DEVICE)
    return (nibbles << 4 * torch.arange(8, device=DEVICE)[:, None]).sum(1).to(torch.int32)


def _scales(height: int, width: int, code_std: float) -> Tensor:
    return (torch.rand(height, width) + 0.5) * WEIGHT_STD / code_std
