"""Adapters for the tiny models, written by peft. Each writer returns peft's model, which is the reference.

`base` is a model's folder, or the model itself, which is left as it is.
"""

import copy
import warnings
from pathlib import Path

import peft
import torch
import transformers

ADDED_TOKENS = ["<|turn|>", "<|done|>", "<|calc|>"]  # Their ids follow the base's. The second one ends a reply.
OWN_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|done|>{% endfor %}<|turn|>assistant "


def write_lora(folder, base, seed=1, **options):
    """`options` are those of peft's LoraConfig. Whatever it trains is random, and changes the logits plainly."""
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"} | options)
    return write_adapter(folder, base, config, seed)


def write_lora_with_tokens(folder, base, seed=2, **options):
    """With ADDED_TOKENS, a tokenizer that has them, and OWN_TEMPLATE. `base` must be a folder."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(base), _copy_of(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ADDED_TOKENS})
    tokenizer.eos_token, tokenizer.chat_template = ADDED_TOKENS[1], OWN_TEMPLATE
    torch.manual_seed(seed)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[-len(ADDED_TOKENS) :].normal_(0, 0.2)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"} | options)
    adapted = _write(folder, model, config, seed, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)
    return adapted


def write_soft_prompt(folder, base, virtual_tokens=6, seed=3):
    width = (model := _copy_of(base)).get_input_embeddings().embedding_dim
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=virtual_tokens, token_dim=width)
    return _write(folder, model, config, seed)


def write_adapter(folder, base, config, seed):
    return _write(folder, _copy_of(base), config, seed)


@torch.inference_mode()
def logprobs_after(model, tokens):
    """[tokens, vocabulary]: line i scores the token after token i. Those of virtual tokens are left out."""
    return model(input_ids=torch.tensor([tokens])).logits[0, -len(tokens) :].float().log_softmax(-1)


def greedy_tokens(model, prompt, count):
    """The `count` tokens that follow the prompt, whether or not an end token is among them."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logprobs_after(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def _copy_of(base):
    if isinstance(base, str | Path):
        return transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager", dtype=torch.float32)
    return copy.deepcopy(base)


def _write(folder, model, config, seed, **saving):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # Of tied tables, and of what peft saves.
        adapted = peft.get_peft_model(model, config).eval()
        for name, parameter in adapted.named_parameters():
            if "modules_to_save" in name:
                parameter.data[[7, -1]] *= -1  # Few enough for --lora-extra-vocab-size.
            elif parameter.requires_grad:
                parameter.data.normal_(0, 0.1)
        adapted.requires_grad_(False).save_pretrained(str(folder), **saving)
    return adapted
