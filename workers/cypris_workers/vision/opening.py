"""Decides whether a checkpoint is served with its tower, and reads its processor's settings."""

from dataclasses import dataclass

from cypris_proto.config import ModelConfig
from cypris_proto.description import Abilities
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.assumed import Assumed
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.folder import Folder
from cypris_workers.checkpoint.json_files import Json, architecture_in, read_json, section
from cypris_workers.checkpoint.opening import folder_with_weights
from cypris_workers.remarks import remarks
from cypris_workers.vision.wiring import Wiring, find_wiring

MOST_IMAGES = 64
SIGNS_OF_A_TOWER = ("vision_config", "mm_vision_tower", "img_processor")


@dataclass(frozen=True)
class Vision:
    """A tower that is to be served."""

    wiring: Wiring
    image_processor: Json  # As the checkpoint has them.
    processor: Json
    most_images: int
    folder: Folder | None  # With its weights, unless they are drawn or assumed.


def find_vision(checkpoint: Checkpoint, options: ModelConfig) -> Vision | str:
    """Or why the model takes no images."""
    raw = checkpoint.config
    if not checkpoint.folder:
        return "a model from a GGUF file reads only text"
    if not (wiring := find_wiring(raw)) and not any(map(raw.get, SIGNS_OF_A_TOWER)):
        return Abilities().why_no_images
    if options.language_model_only:
        return "the server was started with --language-model-only"
    if not (most_images := _image_limit(options)):
        return "the server was started with --limit-mm-per-prompt image=0"
    name = architecture_in(raw) or raw.get("model_type")
    found = _open(checkpoint, wiring, options, most_images) if wiring else f"the tower of {name} is not supported"
    if isinstance(found, str):
        remarks.info("Serving only text, because %s.", found)
    return found


def _open(checkpoint: Checkpoint, wiring: Wiring, options: ModelConfig, most_images: int) -> Vision | str:
    wiring.text_config(checkpoint.config)  # If it is refused, then before any weights are downloaded.
    kind = section(checkpoint.config, "vision_config").get("model_type")
    if kind and wiring.vision_types and kind not in wiring.vision_types:
        return f"a {kind} tower is not supported in {wiring.architectures[0]}"
    assert checkpoint.folder
    processor = read_json(checkpoint.folder / "processor_config.json", required=False)
    image_processor = processor.pop("image_processor", None)
    if not isinstance(image_processor, dict):
        image_processor = read_json(checkpoint.folder / "preprocessor_config.json", required=False)
    if not image_processor and not isinstance(checkpoint, Assumed):  # A plan may have been given config.json alone.
        return "the checkpoint has no preprocessor_config.json"
    folder = folder_with_weights(checkpoint, options)
    if folder and not any(map(wiring.is_of_tower, folder.stored)):
        return "the checkpoint has no tensors of its vision tower"
    most_images = min(most_images, wiring.most_images or most_images)
    return Vision(wiring, image_processor, processor, most_images, folder)


def _image_limit(options: ModelConfig) -> int:
    """Limits for video and audio are met by taking none."""
    limit = (options.limit_mm_per_prompt or {}).get("image", MOST_IMAGES)
    count = limit.get("count", MOST_IMAGES) if isinstance(limit, dict) else limit
    if type(count) is not int or count < 0:
        raise StartupError(f'--limit-mm-per-prompt has {count!r} images: give a count, as in {{"image": 4}}')
    return count
