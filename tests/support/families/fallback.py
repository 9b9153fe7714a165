"""Families that have no wiring file. Each is here for what it does differently."""

WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
NO_PADDING = {"pad_token_id": None}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}

CASES = {
    "olmo 2: norms across heads": ("olmo2", {}),
    "granite: multipliers": ("granite", GRANITE),
    "starcoder2: a window": ("starcoder2", {"sliding_window": 20}),
    "gpt-neox: a renamed head": ("gpt_neox", {}),
    "phi: a bias in the head": ("phi", {}),
    "stablelm: a norm for each head": ("stablelm", {"qk_layernorm": True}),
    "glm-4: interleaved rope": ("glm4", NO_PADDING | {"head_dim": 16}),
    "cohere2: no rope in full layers": ("cohere2", WINDOW | {"logit_scale": 0.5}),
    "opt: shifted positions": ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 32}),
    "vaultgemma: scaled embeddings and soft caps": (
        "vaultgemma",
        WINDOW | {"head_dim": 16, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 4.0},
    ),
    "minicpm3: narrow values": ("minicpm3", LATENT | {"num_key_value_heads": 4}),
    "olmoe: experts": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
}
