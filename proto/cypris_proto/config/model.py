"""Which model is served, and how its files are read."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from cypris_proto.config.fields import Options, Text, option

ToolCallParser = Literal[
    "auto",
    "none",
    "hermes",
    "qwen3_coder",
    "qwen3_xml",
    "llama3_json",
    "llama4_json",
    "mistral",
    "deepseek_v3",
    "deepseek_v31",
    "openai",
]
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "deepseek_v3", "qwen3", "glm45", "olmo3", "mistral", "openai_gptoss"
]
Quantization = Literal[
    "none",
    "gptq",
    "gptq_marlin",
    "marlin",
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fp8",
    "fbgemm_fp8",
    "bitsandbytes",
    "mxfp4",
    "qqq",
    "squeezellm",
    "gguf",
]


class ModelConfig(Options, frozen=True, kw_only=True):
    """Model"""

    model: Annotated[Text, option("A Hugging Face model id, a folder or a GGUF file. ID:Q4_K_M picks one GGUF file.")]
    served_model_name: Annotated[
        tuple[Text, ...], option("Names that the API answers to. Default: the model as given.")
    ] = ()
    tokenizer: Annotated[Text | None, option("Take the tokenizer from this model id or folder.")] = None
    chat_template: Annotated[
        Text | None, option("A Jinja file, its http(s) URL or its text, to replace the model's template.")
    ] = None
    tool_call_parser: Annotated[
        ToolCallParser,
        option("The format of tool calls. auto reads it off the chat template; none leaves them as text."),
    ] = "auto"
    reasoning_parser: Annotated[
        ReasoningParser, option("The format of thinking. auto reads it off the chat template; none leaves it as text.")
    ] = "auto"
    revision: Annotated[Text | None, option("The branch, tag or commit to download.")] = None
    tokenizer_revision: Annotated[
        Text | None, option("The tokenizer's. Default: --revision, unless --tokenizer names another model.")
    ] = None
    download_dir: Annotated[Text | None, option("Where downloads go. Default: the hub's usual cache.")] = None
    ignore_patterns: Annotated[
        tuple[Text, ...], option("Weight files to neither download nor read, such as '*.safetensors'.")
    ] = ()
    use_modelscope: Annotated[
        bool,
        option(
            "Download from ModelScope, not from Hugging Face. It needs cypris[modelscope].",
            env=("APHRODITE_USE_MODELSCOPE", "VLLM_USE_MODELSCOPE"),
        ),
    ] = False
    trust_remote_code: Annotated[bool, option("Run the tokenizer code that comes with a model.")] = False
    dtype: Annotated[
        Literal["auto", "half", "float16", "bfloat16", "float", "float32"],
        option("The type of weights and activations. auto follows the checkpoint, but is 16 bits on a GPU."),
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "safetensors", "pt", "gguf", "bitsandbytes", "dummy"],
        option(
            "Which files to read, where a model has several kinds. pt is .pt or .bin. bitsandbytes equals "
            "-q bitsandbytes. dummy reads no weights and draws them from --seed."
        ),
    ] = "auto"
    quantization: Annotated[
        Quantization,
        option(
            "Not needed for a quantized checkpoint, whose tensors decide. fp8 and bitsandbytes (nf4) quantize an "
            "unquantized one while it loads.",
            "-q",
        ),
    ] = "none"
    task: Annotated[
        Literal["auto", "generate", "embed", "score", "pooling"],
        option(
            "What the model is used for. auto goes by its architecture and its sentence-transformers files. "
            "pooling is score for a classifier, and embed for any other model."
        ),
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any] | None,
        option(
            'JSON that replaces the model\'s pooling, such as {"pooling_type": "MEAN", "normalize": false}.',
            "--override-pooler-config",
        ),
    ] = None
    language_model_only: Annotated[bool, option("Leave a vision tower out, and refuse images.")] = False
    limit_mm_per_prompt: Annotated[
        dict[str, Any] | None, option('The most images in one prompt, as {"image": 4} or image=4. Default: 64.')
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        option('JSON that changes the image processor\'s settings, such as {"max_pixels": 1000000}.'),
    ] = None
    rope_scaling: Annotated[dict[str, Any] | None, option("JSON that replaces the model's RoPE scaling.")] = None
    rope_theta: Annotated[Annotated[float, Meta(gt=1)] | None, option("Replace the model's RoPE base.")] = None
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        option("Seeds dummy weights (else 0) and the requests that bring no seed (else random)."),
    ] = None
    device: Annotated[Literal["auto", "cuda", "cpu"], option("auto takes the GPU if there is one.")] = "auto"
