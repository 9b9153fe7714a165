"""The families with recurrent layers. Few channels keep Triton's interpreter quick."""

JAMBA = {"attn_layer_period": 2, "num_experts": 4, "mamba_expand": 1}
ODD_SIZES = {"hidden_size": 32, "mamba_d_state": 5, "mamba_d_conv": 3, "mamba_dt_rank": 7}
ODD_FLAGS = {"mamba_conv_bias": False, "mamba_proj_bias": True, "tie_word_embeddings": True}
DEEP_JAMBA = {"num_hidden_layers": 4, "attn_layer_period": 4, "attn_layer_offset": 1, "num_experts": 4}

CASES = {
    "jamba": ("jamba", JAMBA | {"attn_layer_offset": 0}),  # Of two stages, the second has no attention layer.
    "jamba, dense": (
        "jamba",
        JAMBA | ODD_SIZES | ODD_FLAGS | {"num_hidden_layers": 3, "attn_layer_offset": 1, "num_experts": 1},
    ),
}
