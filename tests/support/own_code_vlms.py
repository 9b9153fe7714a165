"""Tiny MiniCPM-V and Phi-3-V checkpoints, which transformers cannot write. Their files are spelled as published.

A tensor's values depend only on its name and shape, so that numbers recorded for these models stay true.
"""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer

from cypris.images.processors import open_processor
from cypris.text.prompt_builder import PromptBuilder

TEXT = {"vocab_size": 288, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096, "rope_theta": 10000.0}
TEXT |= {"tie_word_embeddings": False, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
SIGLIP = VISION | {"image_size": 980, "patch_size": 14}
QUERIES = 6
TOKENS = ["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<|user|>", "<|assistant|>"]
TOKENS += ["<|image|>", "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"]  # From 256 on.
PHI_TOWER = "model.vision_embed_tokens."


def template(turn, reply):
    """Like the published ones, it takes only strings."""
    return f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}{{{{ {reply!r} }}}}"


def long_rope(**keys):
    return {
        "short_factor": [1 + lane / 8 for lane in range(32)],
        "long_factor": [1.0 + lane for lane in range(32)],
    } | keys


CHAT_ML = template(r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'", "<|im_start|>assistant\n")
LLAMA_3 = template(r"m.role + '\n\n' + m.content | trim + '<|eot_id|>'", "assistant\n\n")
PHI = template(r"'<|' + m.role + '|>\n' + m.content + '<|end|>\n'", "<|assistant|>\n")


@dataclass(frozen=True)
class Version:
    language: str
    config: dict
    template: str = CHAT_ML
    adds_bos: bool = True


VERSIONS = {
    "minicpm-2.5": Version("llama", {"version": "2.5", "batch_vision_input": True}, LLAMA_3),
    "minicpm-2.5-unbatched": Version("llama", {"version": "2.5", "batch_vision_input": False}, LLAMA_3),
    "minicpm-2.6": Version("qwen2", {"version": 2.6, "drop_vision_last_layer": True}, adds_bos=False),
    "minicpm-4.0": Version(
        "llama",
        {
            "version": 4.0,
            "rope_scaling": long_rope(rope_type="longrope", factor=1.0, original_max_position_embeddings=4100),
        },
    ),
    "minicpm-4.5": Version("qwen3", {"version": 4.5, "head_dim": 32}, adds_bos=False),
    "phi-3-v": Version(
        "phi3",
        {
            "max_position_embeddings": 131072,
            "original_max_position_embeddings": 4096,
            "rope_scaling": long_rope(type="su"),
            "sliding_window": 262144,
        },
        PHI,
    ),
}


def write_checkpoint(folder, name):
    version, folder = VERSIONS[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    sizes = TEXT | {key: size for key, size in version.config.items() if key == "head_dim"}
    with torch.device("meta"):
        language = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(version.language, **sizes)
        )
        config, processor, shapes = (_phi if version.language == "phi3" else _minicpm)(version, language)
    files = {
        "config.json": TEXT | {"torch_dtype": "float32"} | config | version.config,
        "preprocessor_config.json": processor,
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": version.template},
    }
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    _tokenizer(version.adds_bos).save(str(folder / "tokenizer.json"))
    save_file({key: _drawn(key, shape) for key, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def _minicpm(version, language):
    hidden, numbers_images = TEXT["hidden_size"], version.config["version"] != "2.5"
    config = {"model_type": "minicpmv", "architectures": ["MiniCPMV"], "query_num": QUERIES}
    config |= {"auto_map": {"AutoModel": "modeling_minicpmv.MiniCPMV"}, "drop_vision_last_layer": False}
    config |= {"vision_config": SIGLIP | {"model_type": "siglip"}, "slice_config": {"max_slice_nums": 9}}
    processor = {"image_processor_type": "MiniCPMVImageProcessor", "max_slice_nums": 9, "scale_resolution": 140}
    processor |= {"patch_size": 14, "image_feature_size": QUERIES} | ({"use_image_id": True} if numbers_images else {})
    layers = SIGLIP["num_hidden_layers"] - version.config.get("drop_vision_last_layer", False)
    siglip = Idefics2VisionTransformer(Idefics2VisionConfig(**SIGLIP | {"num_hidden_layers": layers}))
    shapes = _shapes("llm.", language) | _shapes("vpm.", siglip)
    shapes |= _shapes("resampler.attn.", torch.nn.MultiheadAttention(hidden, 2))
    for norm in ("q", "kv", "post"):
        shapes |= _shapes(f"resampler.ln_{norm}.", torch.nn.LayerNorm(hidden))
    shapes |= {"resampler.query": (QUERIES, hidden), "resampler.proj": (hidden, hidden)}
    return config, processor, shapes | {"resampler.kv_proj.weight": (hidden, VISION["hidden_size"])}


def _phi(version, language):
    hidden, merged = TEXT["hidden_size"], 4 * VISION["hidden_size"]
    config = {"model_type": "phi3_v", "architectures": ["Phi3VForCausalLM"], "vision_config": VISION}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM"}
    config["embd_layer"] = {"embedding_cls": "image", "hd_transform_order": "sub_glb", "projection_cls": "mlp"}
    config["embd_layer"] |= {"use_hd_transform": True, "with_learnable_separator": True}
    config["img_processor"] = {"name": "clip_vision_model", "model_name": "openai/clip-vit-large-patch14-336"}
    config["img_processor"] |= {"image_dim_out": VISION["hidden_size"], "num_img_tokens": 144}
    processor = {"image_processor_type": "Phi3VImageProcessor", "num_crops": 4, "num_img_tokens": 144}
    shapes = _shapes("", language) | _shapes(f"{PHI_TOWER}img_processor.vision_model.", clip())
    shapes |= _shapes(f"{PHI_TOWER}img_projection.0.", torch.nn.Linear(merged, hidden))
    shapes |= _shapes(f"{PHI_TOWER}img_projection.2.", torch.nn.Linear(hidden, hidden))
    return config, processor, shapes | {f"{PHI_TOWER}glb_GN": (1, 1, merged), f"{PHI_TOWER}sub_GN": (1, 1, 1, merged)}


def clip():
    return transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VISION, image_size=336, patch_size=14))


def _shapes(prefix, module):
    return {prefix + key: tuple(tensor.shape) for key, tensor in module.state_dict().items()}


def _drawn(key, shape):
    """Large enough that a wrong position or order of features changes the logits plainly."""
    values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape).astype(np.float32)
    is_scale = bool(re.search(r"(norm\d?|\.ln_\w+)\.weight", key))
    return torch.from_numpy(values * (0.5 if "position" in key else 0.1) + is_scale)


def _tokenizer(adds_bos):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(TOKENS)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return tokenizer


def picture(width, height):
    """Noise over slopes, with no two parts alike."""
    down, across = np.mgrid[:height, :width]
    slopes = np.stack([across / width, down / height, (across + down) % 97 / 97], axis=-1) * 192
    return Image.fromarray((slopes + np.random.RandomState(width).randint(64, size=slopes.shape)).astype(np.uint8))


def prompt_for(loader, parts):
    """Of one user's turn. `parts` are texts, and the sizes of pictures."""
    processor = open_processor(loader.abilities.images)
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": processor.process(picture(*part), "")}
        for part in parts
    ]
    builder = PromptBuilder(loader.text(), images=loader.abilities.images)
    return builder.from_messages([{"role": "user", "content": content}], {"add_generation_prompt": True}, add_bos=True)
