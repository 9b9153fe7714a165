"""What each family makes of an image, and how its prompts hold one."""

import pkgutil

from cypris.images.processors.base import Processed, Processor
from cypris_proto.images import ImageInterface

__all__ = ["Processed", "Processor", "open_processor"]

FAMILIES = {
    "blip-2": "fixed:Blip2",
    "chameleon": "fixed:Chameleon",
    "fuyu": "grids:Fuyu",
    "gemma3": "fixed:Gemma3",
    "idefics3": "tiled:Idefics3",
    "internvl": "tiled:InternVl",
    "llava": "llava:Llava",
    "llava_next": "llava:LlavaNext",
    "minicpmv": "minicpmv:MiniCpmV",
    "paligemma": "fixed:PaliGemma",
    "phi3_v": "phi3_v:Phi3V",
    "qwen2_5_vl": "grids:QwenVl",
    "qwen2_vl": "grids:QwenVl",
    "smolvlm": "tiled:Idefics3",
}


def open_processor(interface: ImageInterface) -> Processor:
    """It is quick: transformers is imported for the first image."""
    family: type[Processor] = pkgutil.resolve_name(f"{__name__}.{FAMILIES[interface.family]}")
    return family(interface)
