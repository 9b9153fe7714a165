"""Where a GGUF file has each of a model's tensors, and how to undo what llama.cpp's converter did to it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from cypris_workers.checkpoint.base import Shapes
from cypris_workers.checkpoint.expert_sources import EXPERTS_TENSOR
from cypris_workers.checkpoint.gguf.header import Entry
from cypris_workers.checkpoint.sources import Source, changed, joined, renamed

# Replaced in turn, in the name of any tensor.
SPELLINGS = {
    "model.embed_tokens": "token_embd",
    "model.embed_positions": "position_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    # Mamba.
    "self_attn.in_proj": "ssm_in",
    "self_attn.conv1d": "ssm_conv1d",
    "self_attn.x_proj": "ssm_x",
    "self_attn.dt_": "ssm_dt_",
    "self_attn.b_": "ssm_b_",
    "self_attn.c_": "ssm_c_",
    "self_attn.A_log": "ssm_a",
    "self_attn.D": "ssm_d",
    "self_attn.out_proj": "ssm_out",
    # Attention.
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "_proj_with_mqa": "_mqa",
    "self_attn.": "attn_",
    # Experts.
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.gate.": "ffn_gate_inp.",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    # All the rest.
    "mlp.": "ffn_",
    "_proj": "",
    "layernorm": "norm",
}
KEEP_POST_ATTENTION = ("gemma2", "gemma3", "gpt-oss")  # The architectures that do not call that norm ffn_norm,
ADD_ONE_TO_GAINS = ("gemma2", "gemma3", "nemotron")  # and those whose norms count their gains from 1.
QKV, GATE_UP = ("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up")


def find_sources(shapes: Shapes, architecture: str, entries: Mapping[str, Entry]) -> dict[str, Source]:
    own = {"post_attention_layernorm": "post_attention_norm"} if architecture in KEEP_POST_ATTENTION else {}
    keys = {name: renamed(name, SPELLINGS | own) for name in shapes}
    file = _File(architecture, entries, {keys[name]: shape for name, shape in shapes.items()})
    return {name: file.bank(key) if EXPERTS_TENSOR.fullmatch(name) else file.single(key) for name, key in keys.items()}


@dataclass(frozen=True)
class _File:
    architecture: str
    entries: Mapping[str, Entry]
    shapes: Shapes  # The model's, by the keys that they would have alone.

    def bank(self, key: str) -> Source:
        count, rows, *inputs = shape = self.shapes[key]
        if (each := key.replace("_exps.", ".{}.")).format(0) in self.entries:
            return Source(each, shape[1:], experts=count)
        if key not in self.entries and (both := re.sub("_(gate|up)_", "_gate_up_", key)) in self.entries:
            return Source(both, (count, 2 * rows, *inputs), rows=slice(rows) if "_gate_" in key else slice(rows, None))
        return Source(key, shape)

    def single(self, key: str) -> Source:
        shape, entry = self.shapes[key], self.entries.get(key)
        if source := self._joined(key):
            return source
        if key.endswith("norm.weight") and self.architecture in ADD_ONE_TO_GAINS:
            return changed(key, shape, shape, lambda gains: gains.float() - 1)
        if key.endswith(".ssm_a"):
            return changed(key, shape, shape, lambda rates: rates.float().neg().log())
        if entry and entry.shape != shape and entry.shape == tuple(size for size in shape if size != 1):
            return changed(key, entry.shape, shape, lambda squeezed: squeezed.view(shape))
        return Source(key, shape)

    def _joined(self, key: str) -> Source | None:
        if not (match := re.fullmatch(r"(blk\.\d+)\.(\w+)\.(\w+)", key)):
            return None
        layer, part, kind = match.groups()
        if part in QKV and f"{layer}.attn_qkv.{kind}" in self.entries and f"{layer}.attn_v.{kind}" in self.shapes:
            whole, parts = "attn_qkv", list(QKV)
        elif part in GATE_UP and self.architecture == "phi3":
            whole, parts = "ffn_up", list(GATE_UP)
        else:
            return None
        return joined(key, self.shapes[key], whole, {each: self.shapes[f"{layer}.{each}.{kind}"][0] for each in parts})
