"""Fills a model's parameters from safetensors files, after proving from their headers that it can."""

import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.files import Repository, read_json
from cypris_workers.layers.parameters import checkpoint_tensors
from cypris_workers.progress import progress_bar

HARMLESS_ENDINGS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
READERS = 8
DUMMY_STD = 0.02


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, as its header describes it."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key)
            return tensor


def index_tensors(repository: Repository, folder: Path) -> dict[str, Stored]:
    """Every tensor of the checkpoint by name. `folder` holds the repository's small files."""
    stored: dict[str, Stored] = {}
    for path in _weight_files(repository, folder):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is not a dict)
                    if key in stored:
                        raise StartupError(f"{key} is in both {stored[key].path.name} and {path.name}")
                    header = file.get_slice(key)
                    stored[key] = Stored(path, key, tuple(header.get_shape()), header.get_dtype())
        except FileNotFoundError:
            raise StartupError(f"{path} is listed in the checkpoint's index, but is not there") from None
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is cut short or is not a safetensors file: {error}") from None
    return {key: tensor for key, tensor in stored.items() if not key.endswith(HARMLESS_ENDINGS)}


def _weight_files(repository: Repository, folder: Path) -> list[Path]:
    if shards := read_json(folder / "model.safetensors.index.json", required=False).get("weight_map"):
        names = sorted(set(shards.values()))
        folder = repository.fetch(names)
        # An index is often left behind when shards are merged into one file.
        if (folder / names[0]).exists() or not (folder / "model.safetensors").exists():
            return [folder / name for name in names]
    for pattern in ("model.safetensors", "*.safetensors"):
        if paths := sorted(repository.fetch([pattern]).glob(pattern)):
            return paths
    raise StartupError(f"{repository.name} has no safetensors weights, the only format that this release reads")


def check_tensors(model: nn.Module, stored: dict[str, Stored]) -> None:
    """Each parameter must be covered by tensors of the right shape, and no tensor may be left over."""
    wanted = dict(checkpoint_tensors(model))
    if missing := wanted.keys() - stored.keys():
        raise StartupError(f"the checkpoint lacks {_some(missing)}")
    if extra := stored.keys() - wanted.keys():
        described = _some(f"{name} ({stored[name].path.name})" for name in extra)
        raise StartupError(f"the checkpoint has tensors that its config.json does not account for: {described}")
    for name, target in wanted.items():
        tensor = stored[name]
        if tensor.dtype not in FLOAT_TYPES:
            raise StartupError(f"{name} in {tensor.path.name} is {tensor.dtype}: quantized weights are not supported")
        if tensor.shape != target.shape:
            raise StartupError(
                f"{name} in {tensor.path.name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(target.shape)}"
            )
    assert sum(map(torch.numel, wanted.values())) == sum(map(torch.numel, model.parameters())), "a layer hides a part"


def load_tensors(model: nn.Module, stored: dict[str, Stored]) -> None:
    _fill(model, "Loading weights", lambda name, target: target.copy_(stored[name].read()))


def draw_tensors(model: nn.Module, seed: int) -> None:
    """Random weights that depend only on the seed, the tensor's name and the kind of device."""

    def draw(name: str, target: Tensor) -> None:
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        target.normal_(1.0 if name.endswith("norm.weight") else 0.0, DUMMY_STD, generator=generator)

    _fill(model, "Drawing weights", draw)


def _fill(model: nn.Module, title: str, fill: Callable[[str, Tensor], object]) -> None:
    targets = dict(checkpoint_tensors(model))
    with ThreadPoolExecutor(READERS) as pool, progress_bar(title, sum(t.nbytes for t in targets.values())) as advance:
        for _, target in zip(pool.map(fill, targets, targets.values()), targets.values(), strict=True):
            advance(target.nbytes)


def _some(names: Iterable[str], most: int = 4) -> str:
    listed = sorted(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
