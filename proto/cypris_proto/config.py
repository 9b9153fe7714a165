"""Every option, stated once. Flags, environment names and the reference page derive from these structs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Text = Annotated[str, Meta(min_length=1)]
LogLevel = Literal["debug", "info", "warning", "error"]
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
    "qqq",
    "squeezellm",
    "gguf",
]


def option(description: str, *aliases: str, env: tuple[str, ...] = (), env_wins: bool = False) -> Meta:
    """Describe a field. `env` lists variables besides CYPRIS_<FIELD>; with `env_wins` they beat the flag."""
    return Meta(description=description, extra={"aliases": aliases, "env": env, "env_wins": env_wins})


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of options. A subclass's docstring is the group's heading in the help."""


class ModelConfig(Options, frozen=True, kw_only=True):
    """Model"""

    model: Annotated[Text, option("A Hugging Face model id, a folder or a GGUF file. ID:Q4_K_M picks one GGUF file.")]
    served_model_name: Annotated[
        tuple[Text, ...], option("Names that the API answers to. Default: the model as given.")
    ] = ()
    tokenizer: Annotated[Text | None, option("Take the tokenizer from this model id or folder.")] = None
    chat_template: Annotated[Text | None, option("A Jinja file, or its text, to replace the model's template.")] = None
    revision: Annotated[Text | None, option("The branch, tag or commit to download.")] = None
    download_dir: Annotated[Text | None, option("Where downloads go. Default: the Hugging Face cache.")] = None
    trust_remote_code: Annotated[bool, option("Let a model without tokenizer.json run its own tokenizer code.")] = False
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
    rope_scaling: Annotated[dict[str, Any] | None, option("JSON that replaces the model's RoPE scaling.")] = None
    rope_theta: Annotated[Annotated[float, Meta(gt=1)] | None, option("Replace the model's RoPE base.")] = None
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        option("Seeds dummy weights (else 0) and the requests that bring no seed (else random)."),
    ] = None
    device: Annotated[Literal["auto", "cuda", "cpu"], option("auto takes the GPU if there is one.")] = "auto"


class EngineConfig(Options, frozen=True, kw_only=True):
    """Memory and batching"""

    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=2**31 - 1)] | None,
        option("Tokens of prompt plus output. Default: the model's length, or the most that fits."),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)], option("The share of the card's memory to use.", "-gmu")
    ] = 0.9
    cpu_kvcache_space: Annotated[
        Annotated[float, Meta(gt=0, le=2**20)],
        option("GiB of KV cache when the device is the CPU.", env=("APHRODITE_CPU_KVCACHE_SPACE",)),
    ] = 4
    block_size: Annotated[
        Literal[16, 32, 64, 128, 256] | None, option("Tokens in a KV page. Default: 64 on a GPU, 16 on a CPU.")
    ] = None
    num_gpu_blocks_override: Annotated[Positive | None, option("Use exactly this many KV pages.")] = None
    max_num_seqs: Annotated[Positive, option("Requests that run at once. Others wait.")] = 256
    single_user_mode: Annotated[bool, option("Run one request at a time, with KV pages for one context.")] = False
    max_num_batched_tokens: Annotated[
        Positive | None, option("Tokens in one step. Default: 2048 on a GPU, 512 on a CPU.")
    ] = None
    enforce_eager: Annotated[bool, option("Run without CUDA graphs.")] = False
    max_logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=1024)], option("The most alternatives that a request may ask for per token.")
    ] = 20
    metrics_prefix: Annotated[
        Annotated[str, Meta(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")],
        option("What metric names start with. vllm or aphrodite keeps their dashboards working."),
    ] = "cypris"
    disable_log_stats: Annotated[bool, option("Do not log throughput while requests run.")] = False


class HttpConfig(Options, frozen=True, kw_only=True):
    """HTTP"""

    host: Annotated[Text, option("The address to listen on. 0.0.0.0 serves other machines.")] = "127.0.0.1"
    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], option("The port. 0 picks a free one.")] = 2242
    frontends: Annotated[Annotated[int, Meta(ge=1, le=256)], option("Frontend processes that share the port.")] = 1
    api_keys: Annotated[
        tuple[Text, ...],
        option("Require one of these keys.", "--api-key", env=("CYPRIS_API_KEY", "APHRODITE_API_KEY"), env_wins=True),
    ] = ()
    allowed_origins: Annotated[tuple[Text, ...], option("Origins that browsers may call from.")] = ("*",)
    ssl_keyfile: Annotated[Text | None, option("The TLS private key.")] = None
    ssl_certfile: Annotated[Text | None, option("The TLS certificate. With it the server speaks HTTPS.")] = None
    root_path: Annotated[str, option("The path prefix that a proxy in front strips.")] = ""
    response_role: Annotated[Text, option("The role of chat replies.")] = "assistant"
    disable_log_requests: Annotated[bool, option("Do not log a line per finished request.")] = False


class LinkConfig(Options, frozen=True, kw_only=True):
    """Link between frontends and engine"""

    engine: Annotated[
        Text | None,
        option("The engine's address: ipc://PATH or tcp://HOST:PORT. Default: a socket in a private folder."),
    ] = None
    engine_key: Annotated[
        Annotated[str, Meta(min_length=16)] | None,
        option("A shared secret of 16 or more characters. It authenticates and encrypts tcp://, which needs it."),
    ] = None


class LogConfig(Options, frozen=True, kw_only=True):
    """Logging"""

    logging_level: Annotated[LogLevel, option("How much to log.", env=("APHRODITE_LOGGING_LEVEL",))] = "info"
