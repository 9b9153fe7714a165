"""A rank's tower: described from headers, then loaded and run."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cypris_proto.byte_sizes import show_size
from cypris_proto.description import Buffer
from cypris_proto.errors import StartupError
from cypris_proto.images import ArrayType, ImageInterface
from cypris_workers.checkpoint.json_files import Json
from cypris_workers.checkpoint.stored import NAMED_TYPES, some, type_name
from cypris_workers.loading.banks import Matched
from cypris_workers.loading.filling import draw_tensors, load_tensors
from cypris_workers.loading.placement import Placement
from cypris_workers.loading.shard import Shard
from cypris_workers.remarks import remarks
from cypris_workers.runner.inputs.image_features import features_bytes
from cypris_workers.runner.memory import MIB, Addition
from cypris_workers.vision.encoder import Arrays, Encoder, Settings
from cypris_workers.vision.matching import match_tower
from cypris_workers.vision.opening import Vision
from cypris_workers.vision.skeleton import build_encoder, move_buffers

# Not cuDNN's, which makes a plan for each new shape.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SLACK = 32 * MIB  # Small tensors, and the allocator's rounding.
KERNELS = 64 * MIB  # Those of torch that a card loads only for a tower.
WARM_UP_FEATURES = 1024
# Settings of image processors that must agree with the tower, unless its encoder calls them adjustable.
SHAPES = {"size", "crop_size", "patch_size", "temporal_patch_size", "merge_size", "image_grid_pinpoints"}
SHAPES |= {"image_seq_length", "image_feature_size", "num_img_tokens"}
WAY_OUT = "--language-model-only serves the model without images"


def open_tower(vision: Vision, shard: Shard) -> "LoadedTower":
    module, _, name = vision.wiring.encoder.partition(".")
    kind = getattr(importlib.import_module(f"cypris_workers.vision.encoders.{module}"), name)
    image_processor = _adjusted(kind, vision.image_processor, shard.options.mm_processor_kwargs or {})
    settings = Settings(shard.checkpoint.config, image_processor, vision.processor, shard.config.hidden)
    embedding = shard.tables.get(shard.whole.model.embedding_name)
    with _blaming_tower():
        encoder = build_encoder(kind, settings)
        weights = match_tower(encoder, vision.wiring, vision.folder, embedding) if vision.folder else None

    longest_prompt = shard.engine.max_model_len or shard.config.rotary.longest_length
    interface = ImageInterface(
        family=vision.wiring.model_type,
        config=settings.config,
        image_processor=image_processor,
        processor=vision.processor,
        dtype=cast(ArrayType, type_name(_choose_dtype(kind, shard))),
        most_features=min(encoder.most_features, longest_prompt),
        most_images=vision.most_images,
    )
    tower = LoadedTower(encoder, weights, interface, shard)
    size, most = show_size(tower.placement.device_bytes), interface.most_features
    remarks.info("Vision tower: %s of %s. An image takes up to %d tokens.", size, interface.dtype, most)
    return tower


class LoadedTower:
    """Touches no device before `allocate`."""

    def __init__(self, encoder: Encoder, weights: Matched | None, interface: ImageInterface, shard: Shard) -> None:
        """Without `weights`, they are drawn."""
        self._encoder, self._weights, self.interface = encoder, weights, interface
        self._device, self._dtype = shard.device, NAMED_TYPES[interface.dtype]
        self._seed, self._threads = shard.options.seed or 0, torch.get_num_threads()
        self.placement = Placement(encoder, [], self._dtype, 0)
        self.scratch_bytes = _scratch_bytes(encoder, interface.most_features, shard.config.hidden, self._dtype.itemsize)
        self._lines = features_bytes(interface, shard.setup)

    def needs(self) -> Addition:
        buffers = sum(buffer.nbytes for buffer in self._encoder.buffers())
        fixed = self.placement.device_bytes + buffers + self.scratch_bytes + KERNELS * (self._device.type == "cuda")
        return Addition("vision tower", Buffer(fixed) + self._lines)

    def allocate(self) -> None:
        self.placement.place(self._device)
        move_buffers(self._encoder, self._device)

    def fill(self) -> None:
        if self._weights is None:
            draw_tensors(self._encoder, self._seed, 0, "Drawing the vision tower")
        else:
            load_tensors(self._encoder, self._weights, self._device, "Loading the vision tower")
            self._weights = {}

    def warm_up(self) -> None:
        if self._device.type == "cuda":
            self.encode(self.sample(min(WARM_UP_FEATURES, self.interface.most_features)))

    def sample(self, features: int) -> Arrays:
        """A blank image of about so many."""
        return self._own(self._encoder.sample(features))

    def encode(self, arrays: Arrays) -> Tensor:
        threads = torch.get_num_threads()  # Between images, a worker leaves torch only one.
        torch.set_num_threads(self._threads if self._device.type == "cpu" else threads)
        try:
            with torch.no_grad(), sdpa_kernel(ATTENTION):
                return self._encoder.forward(self._own(arrays))
        finally:
            torch.set_num_threads(threads)

    def _own(self, arrays: Arrays) -> Arrays:
        """Frontends go by the first rank's type, and another machine's CPU may call for another."""
        return {
            name: array.to(self._device, self._dtype if array.is_floating_point() else None)
            for name, array in arrays.items()
        }


def _scratch_bytes(encoder: Encoder, features: int, hidden: int, element: int) -> int:
    with torch.device("meta"):  # A mask of the pixels may come with them.
        arrays = sum(array.numel() for array in encoder.sample(features).values()) * (element + 3)
    results = 3 * features * hidden * element
    return encoder.scratch_bytes(features, element) + arrays + results + SLACK


def _adjusted(kind: type[Encoder], image_processor: Json, changes: Json) -> Json:
    known = {*kind.ADJUSTABLE, *(key for key in image_processor if not key.endswith(("_type", "_class", "auto_map")))}
    if unknown := changes.keys() - known:
        raise StartupError(
            f"--mm-processor-kwargs has {some(unknown)}, which this model's image processor does not: "
            f"it has {', '.join(sorted(known))}"
        )
    if fixed := [key for key in changes.keys() & SHAPES - {*kind.ADJUSTABLE} if changes[key] != image_processor[key]]:
        raise StartupError(f"--mm-processor-kwargs changes {some(fixed)}, which this model's tower fixes")
    return kind.adjust(image_processor, changes)


def _choose_dtype(kind: type[Encoder], shard: Shard) -> torch.dtype:
    """On a CPU without instructions for 16 bits, torch multiplies them several times more slowly than float32."""
    overflows = shard.dtype == torch.float16 and kind.OVERFLOWS_FLOAT16 and shard.options.dtype == "auto"
    own = torch.bfloat16 if overflows else shard.dtype
    is_fast = shard.device.type == "cuda" or (own == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return own if is_fast else torch.float32


@contextmanager
def _blaming_tower() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"the vision tower cannot be loaded: {error}. {WAY_OUT}") from error
    except Exception as error:  # A config can make transformers raise anything.
        failure = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise StartupError(f"the vision tower cannot be built from config.json ({failure}). {WAY_OUT}") from error
