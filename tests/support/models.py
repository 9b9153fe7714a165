"""Tiny random models, written by transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from cypris_workers.random_checkpoint import write_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320


def write_tiny_model(folder, model_type="llama", **settings):
    """Weights are large enough that a wrong mask, position or norm changes the logits plainly."""
    torch.manual_seed(0)
    shape = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(model_type, **shape | {"bos_token_id": 0, "eos_token_id": 1} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in name or ".ln_" in name else 0.0, 0.2)
    for correction in corrections_of(model):
        correction.normal_(0, 0.2)
    model.save_pretrained(folder)
    write_tokenizer(folder, VOCAB)
    return model


def corrections_of(model):
    """Of routers' scores. They are learned and saved, but transformers does not count them as parameters."""
    return [buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")]


def edit_json(path, **changes):
    """A value of ... removes its key."""
    contents = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in contents.items() if value is not ...}))


@torch.inference_mode()
def reference_logprobs(model, tokens):
    """[tokens - 1, vocabulary]: line i scores token i + 1."""
    return model(torch.tensor([tokens[:-1]], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def greedy_logprobs(model, prompt, count):
    """Of the tokens that transformers generates."""
    options = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False, "output_logits": True}
    generated = model.generate(torch.tensor([prompt]), return_dict_in_generate=True, **options)
    return torch.cat(generated.logits).log_softmax(-1).amax(-1).tolist()


def edit_tensors(folder, changes):
    """A value of None removes its tensor."""
    tensors = load_file(path := folder / "model.safetensors") | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)
