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
from cypris_workers.checkpoint.stored import some, type_name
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


class LoadedTower:
    """Touches no device before `allocate`."""

    def __init__(self, vision: Vision, shard: Shard, longest_prompt: int) -> None:
        self._device, self._seed = shard.device, shard.options.seed or 0
        module, _, name = vision.wiring.encoder.partition(".")
        kind = getattr(importlib.import_module(f"cypris_workers.vision.encoders.{module}"), name)
        self._dtype, self._threads = _choose_dtype(kind, shard), torch.get_num_threads()
        image_processor = _adjusted(kind, vision.image_processor, shard.options.mm_processor_kwargs or {})
        settings = Settings(shard.checkpoint.config, image_processor, vision.processor, shard.config.hidden)
        table = shard.tables.get(shard.whole.model.embedding_name)
        with _blaming_tower():
            self._encoder = build_encoder(kind, settings)
            self._weights = match_tower(self._encoder, vision.wiring, vision.folder, table) if vision.folder else None
        self._placement = Placement(self._encoder, [], self._dtype, 0)
        most, element = min(self._encoder.most_features, longest_prompt), self._dtype.itemsize
        self.interface = ImageInterface(
            family=vision.wiring.model_type,
            config=settings.config,
            image_processor=image_processor,
            processor=vision.processor,
            dtype=cast(ArrayType, type_name(self._dtype)),
            most_features=most,
            most_images=vision.most_images,
        )
        with torch.device("meta"):  # A mask of the pixels may come with them.
            arrays = sum(array.numel() for array in self._encoder.sample(most).values()) * (element + 3)
        results = 3 * most * settings.hidden * element
        self.scratch_bytes = self._encoder.scratch_bytes(most, element) + arrays + results + SLACK
        self._lines = features_bytes(self.interface, shard.setup)
        size = show_size(self._placement.device_bytes)
        remarks.info("Vision tower: %s of %s. An image takes up to %d tokens.", size, self.interface.dtype, most)

    def needs(self) -> Addition:
        buffers = sum(buffer.nbytes for buffer in self._encoder.buffers())
        fixed = self._placement.device_bytes + buffers + self.scratch_bytes + KERNELS * (self._device.type == "cuda")
        return Addition("vision tower", Buffer(fixed) + self._lines)

    def allocate(self) -> None:
        self._placement.place(self._device)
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
