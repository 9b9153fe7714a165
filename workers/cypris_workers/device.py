"""Chooses the device and the number type, and says how much memory there is."""

from pathlib import Path

import torch

from cypris_proto.config import ModelConfig
from cypris_proto.description import Device
from cypris_proto.errors import StartupError

DTYPES = {
    "half": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "float32": torch.float32,
}
OLDEST_CARD = (8, 0)


def choose_device(options: ModelConfig) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(f"--device cuda, but torch {torch.__version__} sees no GPU")
    if torch.cuda.get_device_capability() < OLDEST_CARD:
        raise StartupError(
            f"the {torch.cuda.get_device_name()} is older than the kernels support (compute capability 8.0): "
            "use --device cpu"
        )
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(options: ModelConfig, checkpoint_dtype: str | None, device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        return DTYPES[options.dtype]
    dtype = DTYPES.get(checkpoint_dtype or "", torch.float32)
    return torch.bfloat16 if dtype == torch.float32 and device.type == "cuda" else dtype


def describe_device(device: torch.device) -> Device:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return Device("cuda", torch.cuda.get_device_name(device), total, free)
    kib = {name: int(value) for name, value, *_ in map(str.split, Path("/proc/meminfo").read_text().splitlines())}
    return Device("cpu", "the CPU", 1024 * kib["MemTotal:"], 1024 * kib["MemAvailable:"])
