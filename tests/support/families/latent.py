"""The families with latent attention."""

SHAPE = {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
SHAPE |= {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
SHAPE |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
V3 = SHAPE | {"num_hidden_layers": 3, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}
MANY_HEADS = {"hidden_size": 80, "num_attention_heads": 20, "num_key_value_heads": 20}

CASES = {
    "deepseek v2 lite": ("deepseek_v2", SHAPE | {"q_lora_rank": None}),
    "deepseek v2": ("deepseek_v2", SHAPE | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}),
    "deepseek v3": ("deepseek_v3", V3),
    "deepseek v3, 20 heads": ("deepseek_v3", SHAPE | MANY_HEADS | {"rope_interleave": False, "attention_bias": True}),
}
