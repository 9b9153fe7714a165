"""The native families whose attention is ordinary and whose MLPs are mixtures of experts."""

import transformers

QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
LIMIT = 3.0 if hasattr(transformers.GptOssConfig, "swiglu_limit") else 7.0  # transformers 5.17 knows only 7.

CASES = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2-moe": ("qwen2_moe", QWEN | WINDOW | {"shared_expert_intermediate_size": 96}),
    "qwen3-moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 16, "sliding_window": 20, "swiglu_limit": LIMIT},
    ),
}
