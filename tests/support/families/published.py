"""Real models' sizes, as their configs spell them. The counts are transformers'."""

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def config(architecture, sizes, kv_heads, positions, **keys):
    usual = dict(zip(SIZES, sizes, strict=True), num_key_value_heads=kv_heads, max_position_embeddings=positions)
    return {"architectures": [f"{architecture}ForCausalLM"], "torch_dtype": "bfloat16", **usual, **keys}


def experts(count_key, count, chosen, **keys):
    return {count_key: count, "num_experts_per_tok": chosen, **keys}


LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
GEMMA3_TEXT = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
GEMMA3_TEXT |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
QWEN_VL = {"architectures": ["Qwen2_5_VLForConditionalGeneration"]}
QWEN_VL["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
GPT2 = {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
QWEN2_MOE = experts("num_experts", 60, 4, moe_intermediate_size=1408, shared_expert_intermediate_size=5632)
QWEN3_MOE = experts("num_experts", 128, 8, moe_intermediate_size=768, head_dim=128)
GPT_OSS = experts("num_local_experts", 32, 4, head_dim=64, quantization_config={"quant_method": "mxfp4"})
GPT_OSS["rope_scaling"] = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT["rope_scaling"] = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
V2 = experts("n_routed_experts", 160, 6, moe_intermediate_size=1536, n_shared_experts=2, first_k_dense_replace=1)
V3 = experts("n_routed_experts", 256, 8, moe_intermediate_size=2048, n_shared_experts=1, first_k_dense_replace=3)
JAMBA = experts("num_experts", 16, 2, attn_layer_period=8, attn_layer_offset=4, mamba_dt_rank=256)

# The parameters, the context and the config.
MODELS = {
    "Command-R+": (
        *(103_810_674_688, 131072),
        config("Cohere", (256000, 12288, 33792, 64, 96), 8, 8192, use_qk_norm=True, model_max_length=131072),
    ),
    "Gemma 2B": (2_506_172_416, 8192, config("Gemma", (256000, 2048, 16384, 18, 8), 1, 8192, hidden_act="gelu")),
    "Chameleon 7B, without its quantizer": (
        *(7_013_666_816, 4096),
        config("Chameleon", (65536, 4096, 11008, 32, 32), 32, 4096, vocabulary_map={"IMGIMGAZ": 4}),
    ),
    "Qwen2.5-VL 7B, without its vision tower": (
        *(7_615_616_512, 128000),
        config("Qwen2", (152064, 3584, 18944, 28, 28), 4, 128000, **QWEN_VL),
    ),
    "Gemma 2 27B": (27_227_128_320, 8192, config("Gemma2", (256000, 4608, 36864, 46, 32), 16, 8192, head_dim=128)),
    "Gemma 3 4B, without its vision tower": (
        *(3_880_263_168, 131072),
        {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": GEMMA3_TEXT},
    ),
    "Phi-3.5-mini": (
        *(3_821_079_552, 131072),
        config("Phi3", (32064, 3072, 8192, 32, 32), 32, 131072, rope_scaling=LONG_ROPE, sliding_window=262144),
    ),
    "Minitron 4B": (4_190_509_056, 4096, config("Nemotron", (256000, 3072, 9216, 32, 24), 8, 4096, kv_channels=128)),
    "Persimmon 8B": (9_397_175_296, 16384, config("Persimmon", (262144, 4096, 16384, 36, 64), 64, 16384)),
    "GPT-2": (124_439_808, 1024, {"architectures": ["GPT2LMHeadModel"], **GPT2}),
    "Mistral 7B": (7_241_732_096, 32768, config("Mistral", (32000, 4096, 14336, 32, 32), 8, 32768)),
    "Mixtral 8x7B": (
        *(46_702_792_704, 32768),
        config("Mixtral", (32000, 4096, 14336, 32, 32), 8, 32768, **experts("num_local_experts", 8, 2)),
    ),
    "Qwen1.5-MoE": (14_315_784_192, 8192, config("Qwen2Moe", (151936, 2048, 5632, 24, 16), 16, 8192, **QWEN2_MOE)),
    "Qwen3-30B-A3B": (30_532_122_624, 40960, config("Qwen3Moe", (151936, 2048, 6144, 48, 32), 4, 40960, **QWEN3_MOE)),
    "gpt-oss-20b": (20_914_757_184, 131072, config("GptOss", (201088, 2880, 2880, 24, 64), 8, 131072, **GPT_OSS)),
    "DeepSeek V2": (
        *(235_741_434_880, 163840),
        config("DeepseekV2", (102400, 5120, 12288, 60, 128), 128, 163840, **LATENT, **V2),
    ),
    "DeepSeek V3, with its routers' corrections": (
        *(671_026_404_352 + 58 * 256, 163840),
        config("DeepseekV3", (129280, 7168, 18432, 61, 128), 128, 163840, **LATENT, **V3),
    ),
    "Jamba 1.5 Mini": (51_570_323_328, 262144, config("Jamba", (65536, 4096, 14336, 32, 32), 8, 262144, **JAMBA)),
}
