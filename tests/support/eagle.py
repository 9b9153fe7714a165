"""Random EAGLE-3 heads in the published layouts, and what they compute, in plain torch.

Usage: python -m tests.support.eagle TARGET FOLDER [DRAFT_VOCAB_SIZE]
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, linear, rms_norm, scaled_dot_product_attention, silu
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
LAYER_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
LAYER_KEYS += ("head_dim", "rope_theta")
SPECULATORS_KEYS = ("draft_vocab_size", "target_hidden_size", TAPS_KEY)
SPECULATORS_KEYS += ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def write_head(target, folder, draft_vocab_size=None, layout="specforge", tables=("lm_head",), **settings):
    """For the model in the folder `target`. `settings` are keys of its config, and `tables` those that it owns.

    The layouts: "eagle" is labelled as Llama and pickled; "specforge"; "speculators" nests and renames its layer.
    """
    model = json.loads((Path(target) / "config.json").read_text())
    config = {"architectures": ["LlamaForCausalLM" if layout == "eagle" else "LlamaForCausalLMEagle3"]}
    config |= {"model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048}
    config |= {key: model[key] for key in LAYER_KEYS if model.get(key)}
    config |= {"draft_vocab_size": draft_vocab_size or model["vocab_size"]}
    if (layers := model["num_hidden_layers"]) < 7:  # Too few for the usual taps.
        config[TAPS_KEY] = [0, layers // 2, layers - 1]
    config |= settings
    tensors = random_tensors(config, tables)
    if layout == "speculators":
        own = {key: config.pop(key) for key in SPECULATORS_KEYS if key in config}
        del config["architectures"]
        labels = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        config = own | labels | {"transformer_layer_config": config}
        tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if layout == "eagle":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder


def random_tensors(config, tables):
    """Each product keeps its input's scale or a little more, so that a wrong mask, position or norm shows."""
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    size, tap = config.get("head_dim") or hidden // heads, config.get("target_hidden_size") or hidden
    queries, keys = heads * size, config.get("num_key_value_heads", heads) * size
    vocab, drafts, taps = config["vocab_size"], config["draft_vocab_size"], len(config.get(TAPS_KEY) or range(3))
    layer = {f"{name}norm": (hidden,) for name in ("input_layer", "hidden_", "post_attention_layer")}
    layer |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
    attention = {"q": (queries, 2 * hidden), "k": (keys, 2 * hidden), "v": (keys, 2 * hidden), "o": (hidden, queries)}
    layer |= {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    shapes = {"fc": (hidden, taps * tap), "norm": (hidden,)} | {f"midlayer.{name}": layer[name] for name in layer}
    shapes |= {name: (drafts if name == "lm_head" else vocab, hidden) for name in tables}
    shapes |= {"input_norm": (taps * tap,)} if config.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{index}": (tap,) for index in range(taps) if config.get("fc_norm")}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    if config.get("attention_bias"):
        shapes |= {f"midlayer.self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}

    chance, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        mean, std = float("norm" in name), 1.5 * shape[1] ** -0.5 if shape[1:] else 0.2
        tensors[name] = torch.empty(shape).normal_(mean, std, generator=chance).bfloat16()
    if drafts < vocab:
        ids = torch.randperm(vocab, generator=chance)[:drafts].sort().values
        tensors |= {"d2t": ids - torch.arange(drafts), "t2d": torch.isin(torch.arange(vocab), ids)}
    return tensors


class ReferenceHead:
    """In float32 on the CPU, with no cache. `target` is a model of transformers."""

    def __init__(self, folder, target):
        config, self._target = json.loads((folder / "config.json").read_text()), target
        self._config = config = config | config.get("transformer_layer_config", {})
        self._path = next(path for path in folder.iterdir() if path.suffix in (".bin", ".safetensors"))
        stored = torch.load(self._path) if self._path.suffix == ".bin" else load_file(self._path)
        self._weights = {
            name.replace("layers.0.", "midlayer."): tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in stored.items()
        }
        self._embedding = self._weights.get("embed_tokens.weight", target.get_input_embeddings().weight)
        self._head = self._weights.get("lm_head.weight", target.get_output_embeddings().weight)
        self._target_ids = torch.arange(len(self._head)) + self._weights.get("d2t", 0)
        layers = target.config.num_hidden_layers
        self._taps = config.get(TAPS_KEY) or (2, layers // 2, layers - 3)
        rope = ("hidden_size", "num_attention_heads", "head_dim", "max_position_embeddings")
        self._layer = LlamaConfig(**{key: config[key] for key in config if key in rope or key.startswith("rope_")})

    @torch.no_grad()
    def draft_logits(self, tokens, steps):
        """[steps, the target's vocabulary]: of chained greedy drafts after `tokens`, at least two of them."""
        features, following, lines = self._fuse(self._tap(tokens[:-1])), list(tokens[1:]), []
        for _ in range(steps):
            outputs, logits = self._run(features, following)
            features = torch.cat([features, outputs[-1:]])
            following.append(int(logits[-1].argmax()))
            lines.append(logits[-1])
        return torch.stack(lines)

    def learn(self, sequences, rounds=40):
        """Overfit the first two drafts after each prefix of these sequences, and save. The head must own its lm_head.

        Many of its drafts for them are then accepted, but only if it is fed as it was here.
        """
        trained = [tensor.requires_grad_() for tensor in self._weights.values() if tensor.is_floating_point()]
        optimizer, taps = torch.optim.Adam(trained, 0.01), [self._tap(tokens[:-2]) for tokens in sequences]
        for _ in range(rounds):
            optimizer.zero_grad()
            for tokens, tapped in zip(sequences, taps, strict=True):
                outputs, first = self._run(self._fuse(tapped), tokens[1:-1])
                second = self._run(torch.cat([self._fuse(tapped[:1]), outputs[:-1]]), tokens[1:-1])[1]
                wanted = torch.tensor(tokens[2:])
                wanted[~torch.isin(wanted, self._target_ids)] = -100
                cross_entropy(torch.cat([first, second]), wanted.repeat(2)).backward()
            optimizer.step()
        (torch.save if self._path.suffix == ".bin" else save_file)(self._weights, self._path)

    @torch.no_grad()
    def _tap(self, tokens):
        states = self._target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer][0] for layer in self._taps], dim=1).float()

    def _fuse(self, tapped):
        if self._config.get("norm_before_fc"):
            tapped = self._norm("input_norm", tapped)
        if self._config.get("fc_norm"):
            taps = tapped.chunk(len(self._taps), dim=1)
            tapped = torch.cat([self._norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)], dim=1)
        return self._linear("fc", tapped)

    def _run(self, features, following):
        embedded = self._norm("midlayer.input_layernorm", self._embedding[following].float())
        normed = self._norm("midlayer.hidden_norm", features)
        residual = normed if self._config.get("norm_before_residual") else features
        stream = residual + self._attend(torch.cat([embedded, normed], dim=1))
        x = self._norm("midlayer.post_attention_layernorm", stream)
        wide = silu(self._linear("midlayer.mlp.gate_proj", x)) * self._linear("midlayer.mlp.up_proj", x)
        stream = stream + self._linear("midlayer.mlp.down_proj", wide)
        final, logits = self._norm("norm", stream), torch.full((len(stream), self._config["vocab_size"]), -torch.inf)
        logits[:, self._target_ids] = final @ self._head.float().T
        return final if self._config.get("norm_output") else stream, logits

    def _attend(self, x):
        block, shape, positions = "midlayer.self_attn", (1, len(x), -1, self._layer.head_dim), torch.arange(len(x))
        q, k, v = (self._linear(f"{block}.{name}_proj", x).view(shape).transpose(1, 2) for name in "qkv")
        if self._config["model_type"] == "qwen3":
            q, k = self._norm(f"{block}.q_norm", q), self._norm(f"{block}.k_norm", k)
        q, k = apply_rotary_pos_emb(q, k, *LlamaRotaryEmbedding(self._layer)(x, positions[None]))
        window = self._config["sliding_window"] if self._config.get("layer_types") == ["sliding_attention"] else len(x)
        distances = positions[:, None] - positions
        out = scaled_dot_product_attention(q, k, v, (distances >= 0) & (distances < window), enable_gqa=True)
        return self._linear(f"{block}.o_proj", out[0].transpose(0, 1).flatten(1))

    def _linear(self, name, x):
        return linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self._weights[f"{name}.weight"], self._config["rms_norm_eps"])


if __name__ == "__main__":
    write_head(*sys.argv[1:3], *map(int, sys.argv[3:]))
