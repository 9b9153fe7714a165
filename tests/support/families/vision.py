"""A tiny model of each vision-language family. Its files are spelled as the published ones are."""

from dataclasses import dataclass, field, replace

TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 512}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
CODES = 16  # In Chameleon's codebook.


@dataclass(frozen=True)
class Vlm:
    model_type: str
    config: dict  # A string under a key that ends in _token_id or _token_index stands for that token's id.
    text: dict | None  # Besides TEXT. None: the language model's settings are at the top.
    image_processor: tuple[str, dict]  # Class names, without their endings.
    processor: tuple[str, dict]
    tokens: dict[str, str]  # Special tokens that tokenizer_config.json names.
    other_tokens: list[str] = field(default_factory=list)
    template: str | None = None
    placeholder: str = "<image>"  # In the text that transformers' processor takes.
    adds_bos: bool = True  # The tokenizer does.
    takes_several: bool = True


def template(turn, image, reply, start=""):
    """`turn` is an expression of `role` and `content`."""
    return (
        start + "{% for message in messages %}{% set role = message.role %}{% set content %}"
        "{% for part in message.content %}{% if part.type == 'image' %}{{ " + repr(image) + " }}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endset %}{{ " + turn + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + repr(reply) + " }}{% endif %}"
    )


def chat_ml(image):
    return template(r"'<|im_start|>' + role + '\n' + content + '<|im_end|>\n'", image, "<|im_start|>assistant\n")


TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
IDEFICS3 = Vlm(
    "idefics3",
    {"vision_config": VISION, "scale_factor": 2, "image_token_id": "<image>", "pad_token_id": "<pad>"},
    {"model_type": "llama"},
    ("Idefics3", TILES),
    ("Idefics3", {"image_seq_len": 4}),
    {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>"},
    ["<image>", "<fake_token_around_image>", "<global-img>"]
    + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    template(r"role | capitalize + ': ' + content + '<end_of_utterance>\n'", "<image>", "Assistant:", "<|im_start|>"),
    adds_bos=False,
)

CLIP = {"vision_config": VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 3}}
CLIP_PROCESSOR = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
LLAVA = Vlm(
    "llava",
    CLIP | {"image_token_index": "<image>", "image_seq_length": 16},
    {"model_type": "llama"},
    ("CLIP", CROPPED),
    ("Llava", CLIP_PROCESSOR | {"image_token": "<image>"}),
    {"bos_token": "<s>", "eos_token": "</s>", "image_token": "<image>"},
    template=template("role | upper + ': ' + content + ' '", "<image>\n", "ASSISTANT:"),
)
PINPOINTS = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}

SIGLIP = {"vision_config": VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}}
GEMMA = {"head_dim": 32, "sliding_window": 20, "query_pre_attn_scalar": 20}
# In PaliGemma 2, transformers 5.17 leaves the logits uncapped.
GEMMA2 = {"model_type": "gemma2", "sliding_window": 128, "final_logit_softcapping": None}
PALIGEMMA = Vlm(
    "paligemma",
    SIGLIP | {"image_token_index": "<image>", "projection_dim": 64, "hidden_size": 64},
    {"model_type": "gemma", "head_dim": 16, "num_key_value_heads": 1},
    ("Siglip", SQUARE | {"image_seq_length": 16}),
    ("PaliGemma", {}),
    {"bos_token": "<bos>", "eos_token": "<eos>"},
    ["<image>"],
)
GEMMA3_IMAGES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA3 = Vlm(
    "gemma3",
    {"vision_config": SIGLIP["vision_config"] | {"patch_size": 4}, "mm_tokens_per_image": 16}
    | {f"{name}_index": token for name, token in GEMMA3_IMAGES.items()},
    GEMMA | {"model_type": "gemma3_text", "layer_types": ["sliding_attention", "full_attention"]},
    ("Gemma3", SQUARE),
    ("Gemma3", {"image_seq_length": 16}),
    {"bos_token": "<bos>", "eos_token": "<end_of_turn>"} | GEMMA3_IMAGES,
    ["<start_of_turn>"],
    template(
        r"'<start_of_turn>' + role + '\n' + content + '<end_of_turn>\n'",
        "<start_of_image>",
        "<start_of_turn>model\n",
        "{{ bos_token }}",
    ),
    "<start_of_image>",
)

QWEN_IDS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
QWEN_IDS |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
QWEN_VISION = {"depth": 2, "num_heads": 2, "patch_size": 4}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
MROPE = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}  # Each axis turns plainly.
QWEN2_VL = Vlm(
    "qwen2_vl",
    QWEN_IDS | MROPE | {"vision_config": QWEN_VISION | {"embed_dim": 32, "hidden_size": 64}},
    None,
    ("Qwen2VL", {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 256, "max_pixels": 2560}),
    ("Qwen2VL", {}),
    {"eos_token": "<|im_end|>"},
    ["<|im_start|>", *QWEN_IDS.values()],
    chat_ml(QWEN_IMAGE),
    QWEN_IMAGE,
    adds_bos=False,
)
WINDOWS = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "window_size": 16}
WINDOWS |= {"fullatt_block_indexes": [1]}

INTERNVL_IMAGES = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
INTERNVL = Vlm(
    "internvl",
    {"vision_config": VISION, "image_token_id": "<IMG_CONTEXT>", "image_seq_length": 4, "tie_word_embeddings": False},
    {"model_type": "qwen2"},
    ("GotOcr2", SQUARE | {"crop_to_patches": False, "min_patches": 1, "max_patches": 6}),
    ("InternVL", {"image_seq_length": 4}),
    {"eos_token": "<|im_end|>", "video_token": "<video>"} | INTERNVL_IMAGES,
    ["<|im_start|>"],
    chat_ml("<IMG_CONTEXT>\n"),
    "<IMG_CONTEXT>",
    adds_bos=False,
)

FUYU = Vlm(
    "fuyu",
    {"hidden_size": 64, "patch_size": 10, "image_token_id": "|SPEAKER|"},
    {"model_type": "persimmon", "num_key_value_heads": 4},
    ("Fuyu", {"size": {"height": 50, "width": 70}, "patch_size": {"height": 10, "width": 10}}),
    ("Fuyu", {}),
    {"bos_token": "|ENDOFTEXT|", "eos_token": "|ENDOFTEXT|"},
    placeholder="",
    takes_several=False,
)

QUANTIZER = {"embed_dim": 8, "num_embeddings": CODES, "latent_channels": 8, "resolution": 32, "base_channels": 32}
QUANTIZER |= {"channel_multiplier": [1, 1, 1, 1], "num_res_blocks": 1}
CHAMELEON = Vlm(
    "chameleon",
    {"vq_config": QUANTIZER},
    None,
    ("Chameleon", CROPPED),
    ("Chameleon", {"image_seq_length": 16, "image_token": "<image>"}),
    {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "<reserved08706>"},
    ["<image>", "<racm3:break>", "<eoss>"]
    + ["IMGIMG" + "".join(chr(ord("A") + int(digit)) for digit in str(code)) + "Z" for code in range(CODES)],
)

QFORMER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
BLIP2 = Vlm(
    "blip-2",
    {"vision_config": VISION, "qformer_config": QFORMER, "num_query_tokens": 6, "image_token_index": "<image>"},
    {"model_type": "opt", "ffn_dim": 128, "word_embed_proj_dim": 64},
    ("Blip", SQUARE),
    ("Blip2", {"num_query_tokens": 6}),
    {"bos_token": "</s>", "eos_token": "</s>"},
    ["<image>"],
    placeholder="",
    takes_several=False,
)

FAMILIES = {
    "idefics3": IDEFICS3,
    "smolvlm": replace(
        IDEFICS3, model_type="smolvlm", image_processor=("SmolVLM", TILES), processor=("SmolVLM", {"image_seq_len": 4})
    ),
    "llava": LLAVA,
    "llava_next": replace(
        LLAVA,
        model_type="llava_next",
        config=LLAVA.config | PINPOINTS,
        text={"model_type": "mistral", "sliding_window": None},
        image_processor=("LlavaNext", CROPPED | PINPOINTS),
        processor=("LlavaNext", LLAVA.processor[1]),
    ),
    "paligemma": PALIGEMMA,
    "paligemma2": replace(PALIGEMMA, text=GEMMA | GEMMA2),
    "gemma3": GEMMA3,
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": replace(
        QWEN2_VL,
        model_type="qwen2_5_vl",
        config=QWEN2_VL.config | {"vision_config": QWEN_VISION | WINDOWS},
        processor=("Qwen2_5_VL", {}),
    ),
    "internvl": INTERNVL,
    "fuyu": FUYU,
    "chameleon": CHAMELEON,
    "blip2": BLIP2,
}
