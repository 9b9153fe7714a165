"""Random valid blocks in one GGUF file, in the mix of types that llama-quantize gives a file of that kind."""

import math
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from cypris_workers.progress import progress_bar
from cypris_workers.random_checkpoint.shapes import DEVICE, WEIGHT_STD, Config, tensor_sizes
from cypris_workers.random_checkpoint.tokenizer import CHAT_TEMPLATE, CONTROL_TOKENS, make_tokens

ROUTER = ".ffn_gate_inp.weight"


def write_gguf(title: str, config: Config, path: Path, file_type: str) -> None:
    architecture = config["model_type"].replace("_", "")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(title)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{file_type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_config(writer, config)
    _add_tokenizer(writer, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    tensors = []
    for name, size in (item for sizes in tensor_sizes(config, stacked=True) for item in sizes.items()):
        key = names.get_name(name, try_suffixes=[".weight", ".bias"]) or name
        is_plain = len(size) == 1 or key.endswith(ROUTER)
        kind = Type.F32 if is_plain else Type.Q8_0 if file_type == "q8_0" else _type_in_q4_k_m(key, config)
        stored = gguf.quant_shape_to_byte_shape(size, kind)
        writer.add_tensor_info(key, stored, np.dtype(np.uint8), math.prod(stored), kind)
        tensors.append((key, kind, math.prod(stored)))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress_bar(f"Writing {title}", sum(nbytes for *_, nbytes in tensors)) as advance:
        for key, kind, nbytes in tensors:
            writer.write_tensor_data(_draw(key, kind, nbytes).cpu().numpy())
            advance(nbytes)
    writer.close()


def _add_config(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if experts := config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def _add_tokenizer(writer: gguf.GGUFWriter, config: Config) -> None:
    tokens = [*make_tokens(config["vocab_size"] - 1), "ĠĠ"]  # llama.cpp refuses a vocabulary without a merge.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_token_types([gguf.TokenType.CONTROL if t in CONTROL_TOKENS else gguf.TokenType.NORMAL for t in tokens])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(CHAT_TEMPLATE)


def _type_in_q4_k_m(key: str, config: Config) -> Type:
    """Six bits go to the head, and to two matrices in the first and last eighths and every third layer between."""
    if key.endswith((".attn_v.weight", ".ffn_down.weight", ".ffn_down_exps.weight")):
        layer, layers = int(key.split(".")[1]), config["num_hidden_layers"]
        wider = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    else:
        wider = key == ("token_embd.weight" if config["tie_word_embeddings"] else "output.weight")
    return Type.Q6_K if wider else Type.Q4_K


def _draw(key: str, kind: Type, nbytes: int) -> Tensor:
    """Any bytes are valid codes, so only the scales need care."""
    if kind == Type.F32:
        return torch.randn(nbytes // 4) * WEIGHT_STD if key.endswith((".bias", ROUTER)) else torch.ones(nbytes // 4)
    size = gguf.GGML_QUANT_SIZES[kind][1]
    lowest = -127 if kind == Type.Q8_0 else -128
    blocks = torch.randint(lowest, 128, (nbytes // size, size), dtype=torch.int8, device=DEVICE).view(torch.uint8)
    halves, std = blocks.view(torch.float16), (torch.rand(len(blocks), device=DEVICE) + 0.5) * WEIGHT_STD
    if kind == Type.Q8_0:
        halves[:, 0] = std / 73.6
    elif kind == Type.Q6_K:
        halves[:, -1] = std / (18.5 * 73.9)  # The deviations of a code and of its signed byte of scale.
    else:
        # Each 32 codes get a scale from 32 to 63 and an equal minimum, which centres them on zero.
        blocks[:, 4:8] = blocks[:, 8:12] = blocks[:, 4:8] | 0b10100000
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
        halves[:, 0] = std / (4.6 * 48.4)
        halves[:, 1] = halves[:, 0] * 7.5
    return blocks
