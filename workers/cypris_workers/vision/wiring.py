"""What each vision-language family is made of. Reading this imports neither transformers nor a tower."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.json_files import Json, architecture_in, section

Names = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Wiring:
    model_type: str
    architectures: Names
    encoder: str  # "module.Class", in the package `encoders`.
    parts: Names  # The modules of a checkpoint that are not its language model, without a leading "model.".
    text_type: str | Callable[[Json], str] = "llama"  # The language model's model_type, unless text_config has one.
    is_flat: bool = False  # The language model's keys may be at the top of config.json, and its type is fixed.
    prefix: str = "language_model."  # Of its tensors in published checkpoints, among `language.PREFIXES`, or none.
    vision_types: Names = ()  # The model_types that vision_config may have, if it has a choice.
    whole_span: Literal["image", "prompt"] | None = None  # Whose tokens see one another.
    most_images: int | None = None  # If its prompts have no place for more.
    end_tokens: Names = ()  # Those that end a turn, although none of its files lists them.

    def text_config(self, raw: Json) -> Json:
        """The language model's own config.json."""
        own = section(raw, "text_config")
        kind = {"model_type": self.text_type if isinstance(self.text_type, str) else self.text_type(raw)}
        text = raw | own | kind if self.is_flat else kind | own
        if text.get("is_encoder_decoder") or "t5" in str(text["model_type"]):
            raise StartupError(
                f"the language model of this {self.architectures[0]} is {text['model_type']}, which has an encoder: "
                "only those with a decoder alone, such as OPT, are supported"
            )
        text["dtype"] = raw.get("dtype") or raw.get("torch_dtype") or own.get("dtype") or own.get("torch_dtype")
        if raw.get("tie_word_embeddings"):  # Releases of transformers differ on which of the two counts.
            text["tie_word_embeddings"] = True
        if self.whole_span == "prompt":
            text["use_bidirectional_attention"] = None
        return {key: value for key, value in text.items() if key not in ("architectures", "auto_map", "text_config")}

    def is_of_tower(self, key: str) -> bool:
        return f"{key.removeprefix('model.')}.".startswith(tuple(f"{part}." for part in self.parts))


TOWER_AND_PROJECTOR = ("vision_tower", "multi_modal_projector")
CLIP_OR_SIGLIP = ("clip_vision_model", "siglip_vision_model")
MINICPM_V_LANGUAGES = {"2.5": "llama", "2.6": "qwen2", "4.0": "llama", "4": "llama", "4.5": "qwen3"}


def _language_of_minicpm_v(raw: Json) -> str:
    if (version := str(raw.get("version", "2.0 or older"))) not in MINICPM_V_LANGUAGES:
        raise StartupError(f"MiniCPM-V {version} is not supported: only 2.5, 2.6, 4.0 and 4.5 are")
    return MINICPM_V_LANGUAGES[version]


WIRINGS = (
    Wiring(
        model_type="idefics3",
        architectures=("Idefics3ForConditionalGeneration",),
        encoder="tiled.Idefics3",
        parts=("vision_model", "connector"),
        prefix="model.text_model.",
    ),
    Wiring(
        model_type="smolvlm",
        architectures=("SmolVLMForConditionalGeneration",),
        encoder="tiled.SmolVlm",
        parts=("vision_model", "connector"),
        prefix="model.text_model.",
    ),
    Wiring(
        model_type="llava",
        architectures=("LlavaForConditionalGeneration",),
        encoder="llava.Llava",
        parts=TOWER_AND_PROJECTOR,
        vision_types=CLIP_OR_SIGLIP,
    ),
    Wiring(
        model_type="llava_next",
        architectures=("LlavaNextForConditionalGeneration",),
        encoder="llava.LlavaNext",
        parts=(*TOWER_AND_PROJECTOR, "image_newline"),
        vision_types=CLIP_OR_SIGLIP,
    ),
    Wiring(
        model_type="gemma3",
        architectures=("Gemma3ForConditionalGeneration",),
        encoder="tiled.Gemma3",
        parts=TOWER_AND_PROJECTOR,
        text_type="gemma3_text",
        is_flat=True,
        whole_span="image",
    ),
    Wiring(
        model_type="paligemma",
        architectures=("PaliGemmaForConditionalGeneration",),
        encoder="tiled.PaliGemma",
        parts=TOWER_AND_PROJECTOR,
        text_type="gemma",
        whole_span="prompt",
    ),
    Wiring(
        model_type="internvl",
        architectures=("InternVLForConditionalGeneration",),
        encoder="tiled.InternVl",
        parts=TOWER_AND_PROJECTOR,
        text_type="qwen2",
    ),
    Wiring(
        model_type="blip-2",
        architectures=("Blip2ForConditionalGeneration",),
        encoder="tiled.Blip2",
        parts=("vision_model", "qformer", "query_tokens", "language_projection"),
        text_type="opt",
        most_images=1,
    ),
    Wiring(
        model_type="qwen2_vl",
        architectures=("Qwen2VLForConditionalGeneration",),
        encoder="qwen.Qwen2Vl",
        parts=("visual",),
        text_type="qwen2_vl_text",
        is_flat=True,
        prefix="",
    ),
    Wiring(
        model_type="qwen2_5_vl",
        architectures=("Qwen2_5_VLForConditionalGeneration",),
        encoder="qwen.Qwen25Vl",
        parts=("visual",),
        text_type="qwen2_5_vl_text",
        is_flat=True,
        prefix="",
    ),
    Wiring(
        model_type="fuyu",
        architectures=("FuyuForCausalLM",),
        encoder="fuyu.Fuyu",
        parts=("vision_embed_tokens",),
        text_type="persimmon",
        is_flat=True,
        most_images=1,
    ),
    Wiring(
        model_type="chameleon",
        architectures=("ChameleonForConditionalGeneration", "ChameleonForCausalLM"),
        encoder="chameleon.Chameleon",
        parts=("vqmodel",),
        text_type="chameleon",
        is_flat=True,
        prefix="",
    ),
    Wiring(
        model_type="minicpmv",
        architectures=("MiniCPMV",),
        encoder="minicpmv.MiniCpmV",
        parts=("vpm", "resampler"),
        text_type=_language_of_minicpm_v,
        is_flat=True,
        prefix="llm.",
        end_tokens=("<|eot_id|>",),
    ),
    Wiring(
        model_type="phi3_v",
        architectures=("Phi3VForCausalLM",),
        encoder="phi3_v.Phi3V",
        parts=("vision_embed_tokens",),
        text_type="phi3",
        is_flat=True,
        prefix="",
        end_tokens=("<|end|>",),
    ),
)


def find_wiring(raw: Json) -> Wiring | None:
    """By the architecture. A Gemma 3 may name only its language model."""
    name = (architecture_in(raw) or "").lower()
    for wiring in WIRINGS:
        is_unnamed = name in ("", "gemma3forcausallm") and raw.get("model_type") == wiring.model_type
        if is_unnamed or name in map(str.lower, wiring.architectures):
            return wiring
    return None
