"""Models of transformers as GGUF files, through the gguf library's writer and its table of names."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from cypris_workers.random_checkpoint.tokenizer import CHAT_TEMPLATE, make_tokens

# The library reads these types but does not write them. Where a block has its float16 scales, and their usual size:
DRAWN = {
    Type.Q2_K: ((80, 82), 3e-3),
    Type.Q3_K: ((108,), 1e-3),
    Type.Q4_K: ((0, 2), 1e-4),
    Type.Q5_K: ((0, 2), 5e-5),
    Type.Q6_K: ((208,), 3e-5),
    Type.IQ4_NL: ((0,), 5e-4),
    Type.IQ4_XS: ((0,), 3e-5),
}
BLOCK_TYPES = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, *DRAWN]


def encode(weight, kind):
    """The bytes of the weight; or, for the types in DRAWN, of random blocks."""
    if kind not in DRAWN:
        return gguf.quantize(weight, kind)
    rng, (length, size), (places, usual) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind], DRAWN[kind]
    blocks = rng.integers(0, 256, (weight.size // length, size), dtype=np.uint8)
    for place in places:
        blocks.view(np.float16)[:, place // 2] = rng.normal(0, usual, len(blocks))
    return blocks.reshape(len(weight), -1)


def word_vocabulary(size):
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": make_tokens(size),
        "tokenizer.ggml.token_type": [3, 3] + [1] * (size - 2),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def smol_vocabulary(tokenizer):
    """`tokenizer` is that of transformers."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    control = tokenizer.added_tokens_decoder
    return {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in control else 1 for token in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in definition["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def write_gguf(path, model, types=lambda key: Type.F32, metadata=None, tensors=None, **options):
    """Leaves the model with the weights that the file holds. In `metadata` and `tensors`, None removes a key.

    `types` gives each matrix's type. A value of `tensors` is an array, or one and its type. `options` go to the writer.
    """
    config = model.config
    name = "llama" if config.model_type == "mistral" else config.model_type
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    values = {
        f"{name}.block_count": config.num_hidden_layers,
        f"{name}.context_length": config.max_position_embeddings,
        f"{name}.embedding_length": config.hidden_size,
        f"{name}.feed_forward_length": config.intermediate_size,
        f"{name}.attention.head_count": config.num_attention_heads,
        f"{name}.attention.head_count_kv": config.num_key_value_heads,
        f"{name}.attention.key_length": head,
        f"{name}.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        f"{name}.rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, name, **options)
    for key, value in (values | word_vocabulary(config.vocab_size) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in (dict(_encode_model(model, name, head, types)) | (tensors or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@torch.no_grad()
def _encode_model(model, architecture, head, types):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        key = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = types(key) if parameter.dim() == 2 else Type.F32
        data = encode(parameter.numpy(), kind)
        parameter.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            data = data.reshape(-1, 2, head // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        yield key, (data, kind)
