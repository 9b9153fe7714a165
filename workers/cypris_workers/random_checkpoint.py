"""Writes a seeded random checkpoint with a real model's shape, for timing without a download.

The files follow the Hugging Face layout, so any server loads them as it would the real model. Its
text is noise: use it for speed and for logit comparisons, never for quality.
"""

import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cypris_proto.errors import StartupError
from cypris_proto.launch import CheckpointLaunch
from cypris_proto.process import Parent, run_child
from cypris_workers.checkpoint.files import read_json
from cypris_workers.progress import progress_bar

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WEIGHT_STD = 0.02
GPTQ_GROUP = 128
MARK = "random_weights"  # In config.json. Only a folder with it is ever overwritten.

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 151936}
QWEN3_MOE = {**QWEN3, "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}


def decoder(family: Config, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int) -> Config:
    return {
        **family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


SHAPES: dict[str, Config] = {
    "llama-8b": decoder(LLAMA, 32, 4096, 14336, 32, 8),
    "qwen3-0.6b": {**decoder(QWEN3, 28, 1024, 3072, 16, 8), "tie_word_embeddings": True},
    "qwen3-14b": decoder(QWEN3, 40, 5120, 17408, 40, 8),
    # Qwen3-30B-A3B with 24 of its 48 layers, so that it is written and loaded in seconds.
    "qwen3-moe": {
        **decoder(QWEN3_MOE, 24, 2048, 6144, 32, 4),
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "tiny": {**decoder(LLAMA, 2, 256, 512, 2, 1), "vocab_size": 32000},
}

FP8_SCHEME = {"num_bits": 8, "type": "float", "symmetric": True}
QUANTIZATION: dict[str, Config] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GPTQ_GROUP, "desc_act": False, "sym": True},
    "fp8": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {**FP8_SCHEME, "strategy": "channel", "dynamic": False},
                "input_activations": {**FP8_SCHEME, "strategy": "token", "dynamic": True},
            }
        },
    },
}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE) * WEIGHT_STD


def linear(name: str, rows: int, columns: int, weight_format: str) -> Tensors:
    if weight_format == "gptq":
        # Codes 1..15 around the zero point 8 keep the weights' mean at zero.
        codes = torch.randint(1, 16, (columns // 8, 8, rows), device=DEVICE)
        shifts = 4 * torch.arange(8, device=DEVICE)[None, :, None]
        groups = columns // GPTQ_GROUP
        return {
            f"{name}.qweight": (codes << shifts).sum(1).to(torch.int32),
            f"{name}.qzeros": torch.full((groups, rows // 8), 0x77777777, dtype=torch.int32),
            f"{name}.scales": (torch.rand(groups, rows) + 0.5) * WEIGHT_STD / 4.3,
            f"{name}.g_idx": (torch.arange(columns) // GPTQ_GROUP).to(torch.int32),
        }
    weight = normal(rows, columns)
    if weight_format == "fp8":
        scale = weight.abs().amax(1, keepdim=True) / 448
        return {f"{name}.weight": (weight / scale).to(torch.float8_e4m3fn), f"{name}.weight_scale": scale}
    return {f"{name}.weight": weight}


def shards(config: Config, weight_format: str) -> Iterator[Tensors]:
    hidden, vocab, head = config["hidden_size"], config["vocab_size"], config["head_dim"]
    query, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    ends = {"model.embed_tokens.weight": normal(vocab, hidden), "model.norm.weight": torch.ones(hidden)}
    if not config["tie_word_embeddings"]:
        ends["lm_head.weight"] = normal(vocab, hidden)
    yield ends

    for index in range(config["num_hidden_layers"]):
        layer = {f"{norm}_layernorm.weight": torch.ones(hidden) for norm in ("input", "post_attention")}
        if config["model_type"] != "llama":
            layer |= {f"self_attn.{norm}_norm.weight": torch.ones(head) for norm in "qk"}
        for name, rows, columns in (("q", query, hidden), ("k", kv, hidden), ("v", kv, hidden), ("o", hidden, query)):
            layer |= linear(f"self_attn.{name}_proj", rows, columns, weight_format)
        mlps, width = ["mlp"], config["intermediate_size"]
        if experts := config.get("num_experts"):
            layer["mlp.gate.weight"] = normal(experts, hidden)
            mlps, width = [f"mlp.experts.{e}" for e in range(experts)], config["moe_intermediate_size"]
        for mlp in mlps:
            for name, rows, columns in (("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)):
                layer |= linear(f"{mlp}.{name}_proj", rows, columns, weight_format)
        yield {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A byte-level tokenizer in which every id above the bytes decodes to one short word."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(["<s>", "</s>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(shape: str, folder: Path, weight_format: str) -> None:
    torch.manual_seed(0)
    dtype = "float16" if weight_format == "gptq" else "bfloat16"
    config = {**SHAPES[shape], "torch_dtype": dtype, MARK: True}
    if weight_format in QUANTIZATION:
        config["quantization_config"] = QUANTIZATION[weight_format]
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not read_json(folder / "config.json", required=False).get(MARK):
        raise StartupError(f"{folder} holds other files: name a new or empty folder")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weight_map: dict[str, str] = {}
    with progress_bar(f"Writing {shape}", config["num_hidden_layers"] + 1) as advance:
        for number, shard in enumerate(shards(config, weight_format)):
            file = f"model-{number:05}.safetensors"
            cast = {k: v.to(getattr(torch, dtype)) if v.dtype == torch.float32 else v for k, v in shard.items()}
            save_file({k: v.cpu() for k, v in cast.items()}, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(shard, file)
            advance(1)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    write_tokenizer(folder, config["vocab_size"])


def main(launch: CheckpointLaunch, parent: Parent) -> None:
    if launch.shape not in SHAPES:
        raise StartupError(f"there is no shape {launch.shape!r}: choose from {', '.join(SHAPES)}")
    try:
        write_checkpoint(launch.shape, Path(launch.folder), launch.weight_format)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot write to {launch.folder}: {error}") from None


if __name__ == "__main__":
    run_child("writer", CheckpointLaunch, main)
