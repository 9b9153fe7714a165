"""The native families without experts."""

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
MIXED_LAYERS = ["full_attention", "sliding_attention"]
GEMMA = {"sliding_window": 20, "query_pre_attn_scalar": 20}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
PHI = {"pad_token_id": None}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2, 2.5, 3, 4], "long_factor": [2.0, 4, 6, 8, 10, 12]}

CASES = {
    "llama 2": ("llama", {"num_key_value_heads": 4}),
    "llama 3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}),
    "llama, dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral, sliding": ("mistral", {"sliding_window": 20}),
    "mistral, some layers sliding": ("ministral", {"sliding_window": 20, "head_dim": 16, "layer_types": MIXED_LAYERS}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen2, some layers sliding": (
        "qwen2",
        {"num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "llama, heads of 120": ("llama", {"head_dim": 120}),
    "command-r": ("cohere", {"logit_scale": 0.5}),
    "command-r+": ("cohere", {"use_qk_norm": True, "logit_scale": 0.8, "num_attention_heads": 8}),
    "gemma": ("gemma", {"head_dim": 16, "num_key_value_heads": 1, "hidden_size": 32}),
    "gemma 2": ("gemma2", GEMMA | {"head_dim": 32, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0}),
    "gemma 3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "head_dim": 16, "rope_parameters": GEMMA3_ROPE}),
    "gemma 3, heads of 256": ("gemma3_text", GEMMA | {"layer_types": MIXED_LAYERS, "query_pre_attn_scalar": 256}),
    "phi-3, heads of 96": ("phi3", PHI | {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": 20}),
    "phi-4-mini": (
        "phi3",
        PHI | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 256},
    ),
    "nemotron, heads of 80": ("nemotron", {"head_dim": 80, "mlp_bias": True}),
    "persimmon": ("persimmon", {}),
    "gpt-2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
