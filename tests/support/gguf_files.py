"""Models of transformers as GGUF files, through the gguf library's writer and its table of names."""

import json
import random

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from cypris_proto.sampling import Sampling
from cypris_workers.random_checkpoint.tokenizer import CHAT_TEMPLATE, make_tokens
from tests.support.gguf_families import ARCHITECTURES, head_size, keys_of, tensors_of
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, reference_logprobs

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
BLOCK_TYPES = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.MXFP4, *DRAWN]
NEVER_QUANTIZED = ("_norm", "gate_inp", "position_embd", "ssm_a", "ssm_conv1d", ".bias")


def encode(weight, kind):
    """The bytes of the weight; or, for the types in DRAWN, of random blocks."""
    if kind not in DRAWN:
        return gguf.quantize(weight, kind)
    rng, (length, size), (places, usual) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind], DRAWN[kind]
    blocks = rng.integers(0, 256, (weight.size // length, size), dtype=np.uint8)
    for place in places:
        blocks.view(np.float16)[:, place // 2] = rng.normal(0, usual, len(blocks))
    return blocks.reshape(*weight.shape[:-1], -1)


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
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    values = {f"{name}.{key}": value for key, value in keys_of(config).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, name, **options)
    for key, value in (values | word_vocabulary(config.vocab_size) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in (dict(encode_model(model, types)) | (tensors or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def largest_error(path, reference, ranks=1, **options):
    """Among the log-probabilities of a prompt and a few tokens after it. `reference` is a model of transformers."""
    prompt = random.Random(0).choices(range(VOCAB), k=100)
    scored, options = Sampling(temperature=0, logprobs=VOCAB, prompt_logprobs=VOCAB), options | {"dtype": "float32"}
    engine = RanksEngine(path, ranks, **options) if ranks > 1 else LocalEngine(path, **options)
    (result,) = engine.generate([prompt], 4, scored)
    return result.errors_against(reference_logprobs(reference, result.tokens)).abs().max()


@torch.no_grad()
def encode_model(model, types=lambda key: Type.F32):
    """Each tensor's key, and its data and type."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, tensor in tensors_of(model):
        key = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = types(key) if tensor.dim() > 1 and not any(part in key for part in NEVER_QUANTIZED) else Type.F32
        data = encode(tensor.contiguous().numpy(), kind)
        tensor.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            data = data.reshape(-1, 2, head_size(config) // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        yield key, (data, kind)
