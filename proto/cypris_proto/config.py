"""Every option, stated once. Flags, environment names and the reference page derive from these structs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cypris_proto.adapters import AdapterKind, AdapterSource
from cypris_proto.byte_sizes import parse_size
from cypris_proto.errors import StartupError

MOST_GIBIBYTES = 2**20
MOST_RANKS = 256
MOST_DRAFTS = 16
NGRAM = "[ngram]"
NGRAM_NAMES = (NGRAM, "ngram")

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Text = Annotated[str, Meta(min_length=1)]
Gibibytes = Annotated[float, Meta(ge=0, le=MOST_GIBIBYTES)]
RankCount = Annotated[int, Meta(ge=1, le=MOST_RANKS)]
LogLevel = Literal["debug", "info", "warning", "error"]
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


def option(description: str, *aliases: str, env: tuple[str, ...] = (), env_wins: bool = False) -> Meta:
    """Describe a field. `env` lists variables besides CYPRIS_<FIELD>; with `env_wins` they beat the flag."""
    return Meta(description=description, extra={"aliases": aliases, "env": env, "env_wins": env_wins})


TokensAsIds = Annotated[bool, option("In logprobs, write each token as token_id:ID.")]
ResponseRole = Annotated[Text, option("The role of chat replies.")]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of options. A subclass's docstring is the group's heading in the help."""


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
    rope_scaling: Annotated[dict[str, Any] | None, option("JSON that replaces the model's RoPE scaling.")] = None
    rope_theta: Annotated[Annotated[float, Meta(gt=1)] | None, option("Replace the model's RoPE base.")] = None
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        option("Seeds dummy weights (else 0) and the requests that bring no seed (else random)."),
    ] = None
    device: Annotated[Literal["auto", "cuda", "cpu"], option("auto takes the GPU if there is one.")] = "auto"


class AdapterConfig(Options, frozen=True, kw_only=True):
    """Adapters"""

    enable_lora: Annotated[bool, option("Keep room for LoRA adapters. --lora-modules implies it.")] = False
    lora_modules: Annotated[
        tuple[Text, ...], option("Adapters to serve, each as NAME=PATH. PATH is a PEFT folder or a model id.")
    ] = ()
    max_loras: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        option("Adapters on the device, and so in one step. Default: those of --lora-modules, within 4 to 8."),
    ] = None
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=512)] | None,
        option("The highest rank. Default: that of --lora-modules, and at least 16."),
    ] = None
    lora_extra_vocab_size: Annotated[
        Annotated[int, Meta(ge=0, le=4096)], option("Tokens that an adapter may add or replace.")
    ] = 256
    max_cpu_loras: Annotated[
        Positive, option("Adapters of both kinds that may be loaded at once. All are kept in host memory.")
    ] = 256
    enable_prompt_adapter: Annotated[bool, option("Keep room for soft prompts. --prompt-adapters implies it.")] = False
    prompt_adapters: Annotated[tuple[Text, ...], option("Prompt-tuning adapters to serve, each as NAME=PATH.")] = ()
    max_prompt_adapters: Annotated[Annotated[int, Meta(ge=1, le=256)], option("Soft prompts on the device.")] = 8
    max_prompt_adapter_token: Annotated[
        Annotated[int, Meta(ge=0, le=8192)],
        option("The most virtual tokens. Default, or 0: those of --prompt-adapters, and at least 128."),
    ] = 0

    def __post_init__(self) -> None:
        names = set()
        for flag, entries in (("--lora-modules", self.lora_modules), ("--prompt-adapters", self.prompt_adapters)):
            for entry in entries:
                name, _, path = entry.partition("=")
                if not (name and path):
                    raise StartupError(f"{flag} takes every word that follows as NAME=PATH, and {entry[:200]!r} is not")
                if name in names:
                    raise StartupError(f"{flag}: two adapters are named {name[:200]!r}")
                names.add(name)

    @property
    def lora_slots(self) -> int:
        if not (self.enable_lora or self.lora_modules):
            return 0
        return self.max_loras or min(max(len(self.lora_modules), 4), 8)

    @property
    def soft_prompt_slots(self) -> int:
        return self.max_prompt_adapters if self.enable_prompt_adapter or self.prompt_adapters else 0

    @property
    def extra_tokens(self) -> int:
        """What the sampler's vocabulary has beyond the model's."""
        return self.lora_extra_vocab_size if self.lora_slots else 0

    def named(self) -> list[AdapterSource]:
        """Those that are loaded at the start."""
        given: list[tuple[AdapterKind, tuple[str, ...]]] = [
            ("lora", self.lora_modules),
            ("soft prompt", self.prompt_adapters),
        ]
        return [AdapterSource(kind, *entry.split("=", 1)) for kind, entries in given for entry in entries]


class SpeculationConfig(Options, frozen=True, kw_only=True):
    """Speculative decoding"""

    speculative_model: Annotated[
        Text | None, option("A draft model, an EAGLE-3 head, or [ngram] to look drafts up in the context.")
    ] = None
    speculative_config: Annotated[
        dict[str, Any] | None, option("The same options as one JSON object, with vLLM's keys.", "-sc")
    ] = None
    speculative_method: Annotated[
        Literal["auto", "ngram", "draft_model", "eagle3"], option("auto reads it off --speculative-model.")
    ] = "auto"
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_DRAFTS)], option("The most drafts for a request in one step.")
    ] = 5
    fixed_draft_length: Annotated[bool, option("Always draft that many, whether or not it pays.")] = False
    ngram_prompt_lookup_max: Annotated[
        Annotated[int, Meta(ge=1, le=64)], option("The longest run of last tokens that is looked up.")
    ] = 8
    ngram_prompt_lookup_min: Annotated[Annotated[int, Meta(ge=1, le=64)], option("The shortest.")] = 1
    speculative_revision: Annotated[Text | None, option("The draft's branch, tag or commit.")] = None
    speculative_model_quantization: Annotated[Quantization, option("As --quantization, for a draft model.")] = "none"
    speculative_draft_tensor_parallel_size: Annotated[
        RankCount, option("1 gives each rank a whole draft model; --tensor-parallel-size splits it.")
    ] = 1
    speculative_max_model_len: Annotated[
        Positive | None, option("Longer contexts get no drafts. Default: the draft's own length.")
    ] = None
    speculative_disable_by_batch_size: Annotated[
        Positive | None, option("Draft nothing while this many requests run.")
    ] = None

    def __post_init__(self) -> None:
        method, model = self.speculative_method, self.speculative_model
        if method == "ngram" and model and model not in NGRAM_NAMES:
            raise StartupError(f"--speculative-method ngram uses no model, but --speculative-model is {model[:200]!r}")
        if method not in ("auto", "ngram") and model in (None, *NGRAM_NAMES):
            raise StartupError(f"--speculative-method {method} needs a folder or a model id as --speculative-model")
        if self.ngram_prompt_lookup_min > self.ngram_prompt_lookup_max:
            raise StartupError(
                f"--ngram-prompt-lookup-min {self.ngram_prompt_lookup_min} is above "
                f"--ngram-prompt-lookup-max {self.ngram_prompt_lookup_max}"
            )

    @property
    def looks_up(self) -> bool:
        return self.speculative_method == "ngram" or self.speculative_model in NGRAM_NAMES

    @property
    def drafts(self) -> int:
        """0 without speculation."""
        return self.num_speculative_tokens if self.speculative_model or self.looks_up else 0


class EngineConfig(Options, frozen=True, kw_only=True):
    """Memory and batching"""

    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=2**31 - 1)] | None,
        option(
            "Tokens of prompt plus output; 32k is 32000 and 32K is 32768. Default, or auto: the model's length, or the "
            "most that fits. More than the model was trained for applies YaRN."
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)],
        option("The share of the card's memory to use, as far as it is free. Ranks on one card divide it.", "-gmu"),
    ] = 0.9
    kv_cache_memory: Annotated[
        Text | None,
        option(
            "Each rank's KV cache, such as 8GiB or 512MiB (G and GB mean GiB), in place of all that "
            "--gpu-memory-utilization leaves, or of --cpu-kvcache-space.",
            "--kv-cache-memory-bytes",
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"],
        option("auto is the type of --dtype. The others hold twice the tokens; fp8 is fp8_e4m3."),
    ] = "auto"
    cpu_offload_gb: Annotated[
        Gibibytes, option("GiB of each rank's weights that stay in host memory, and cross the bus in every step.")
    ] = 0
    swap_space: Annotated[
        Gibibytes, option("GiB of host memory for each rank, where the prefix cache keeps the pages that it evicts.")
    ] = 0
    cpu_kvcache_space: Annotated[
        Annotated[float, Meta(gt=0, le=MOST_GIBIBYTES)],
        option("GiB of KV cache when the device is the CPU. Ranks divide it.", env=("APHRODITE_CPU_KVCACHE_SPACE",)),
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
    enable_prefix_caching: Annotated[
        bool, option("Let requests reuse the KV pages of earlier ones that began alike.", "--context-shift")
    ] = True
    enforce_eager: Annotated[bool, option("Run without CUDA graphs.")] = False
    max_logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=1024)], option("The most alternatives that a request may ask for per token.")
    ] = 20
    metrics_prefix: Annotated[
        Annotated[str, Meta(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")],
        option("What metric names start with. vllm or aphrodite keeps their dashboards working."),
    ] = "cypris"
    disable_log_stats: Annotated[bool, option("Do not log throughput while requests run.")] = False

    adapters: AdapterConfig = AdapterConfig()  # Groups of their own.
    speculation: SpeculationConfig = SpeculationConfig()

    def __post_init__(self) -> None:
        if self.kv_cache_memory:
            parse_size(self.kv_cache_memory, "--kv-cache-memory")

    @property
    def rows(self) -> int:
        return 1 if self.single_user_mode else self.max_num_seqs

    def step_tokens(self, device_kind: str) -> int:
        return self.max_num_batched_tokens or (2048 if device_kind == "cuda" else 512)


class ParallelConfig(Options, frozen=True, kw_only=True):
    """Several GPUs"""

    tensor_parallel_size: Annotated[RankCount, option("Ranks that split each layer.", "-tp")] = 1
    pipeline_parallel_size: Annotated[RankCount, option("Stages, each of which holds some of the layers.", "-pp")] = 1
    pipeline_layers: Annotated[
        Annotated[str, Meta(pattern=r"^ *[1-9]\d{0,5}( *, *[1-9]\d{0,5})* *$")] | None,
        option(
            "Each stage's number of layers, such as 20,12. Default: an even split.",
            env=("VLLM_PP_LAYER_PARTITION", "APHRODITE_PP_LAYER_PARTITION"),
        ),
    ] = None
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"], option("mp starts the ranks on this machine, ray on a Ray cluster.")
    ] = "mp"
    rank_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=10**6)], option("Seconds that ranks wait for one another before they give up.")
    ] = 300

    def __post_init__(self) -> None:
        if self.ranks > MOST_RANKS:
            raise StartupError(f"the parallel sizes make {self.ranks} ranks, and {MOST_RANKS} is the most")
        if self.pipeline_layers and (stages := self.pipeline_layers.count(",") + 1) != self.pipeline_parallel_size:
            raise StartupError(
                f"the layer split {self.pipeline_layers} (--pipeline-layers, or its variable) is for "
                f"--pipeline-parallel-size {stages}, not {self.pipeline_parallel_size}"
            )

    @property
    def ranks(self) -> int:
        """They count through one stage, then the next."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def sampling_rank(self) -> int:
        """The one whose tokens and scores count."""
        return self.ranks - self.tensor_parallel_size


class HttpConfig(Options, frozen=True, kw_only=True):
    """HTTP"""

    host: Annotated[Text, option("The address to listen on. 0.0.0.0 serves other machines.")] = "127.0.0.1"
    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], option("The port. 0 picks a free one.")] = 2242
    frontends: Annotated[Annotated[int, Meta(ge=1, le=256)], option("Frontend processes that share the port.")] = 1
    api_keys: Annotated[
        tuple[Text, ...],
        option(
            "Require one of these keys.",
            "--api-key",
            env=("CYPRIS_API_KEY", "APHRODITE_API_KEY"),
            env_wins=True,
        ),
    ] = ()
    admin_key: Annotated[
        Text | None,
        option(
            "Turns the admin routes on, which need it. It is also an API key.",
            env=("APHRODITE_ADMIN_KEY",),
            env_wins=True,
        ),
    ] = None
    allowed_origins: Annotated[tuple[Text, ...], option("Origins that browsers may call from.")] = ("*",)
    allowed_methods: Annotated[tuple[Text, ...], option("Methods that they may use.")] = ("*",)
    allowed_headers: Annotated[tuple[Text, ...], option("Headers that they may send.")] = ("*",)
    allow_credentials: Annotated[bool, option("Let them send cookies and other credentials.")] = False
    ssl_keyfile: Annotated[Text | None, option("The TLS private key.")] = None
    ssl_certfile: Annotated[Text | None, option("The TLS certificate. With it the server speaks HTTPS.")] = None
    ssl_ca_certs: Annotated[Text | None, option("The authorities that clients' certificates must come from.")] = None
    ssl_cert_reqs: Annotated[
        Literal[0, 1, 2], option("A client's certificate is not asked for (0), optional (1) or required (2).")
    ] = 0
    root_path: Annotated[str, option("The path prefix of a proxy in front, which may strip it or not.")] = ""
    response_role: ResponseRole = "assistant"
    return_tokens_as_token_ids: TokensAsIds = False
    disable_log_requests: Annotated[bool, option("Do not log a line per finished request.")] = False

    def __post_init__(self) -> None:
        if self.ssl_cert_reqs and not (self.ssl_certfile and self.ssl_ca_certs):
            raise StartupError("--ssl-cert-reqs needs --ssl-certfile and --ssl-ca-certs")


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


class PlanConfig(Options, frozen=True, kw_only=True):
    """Only for cypris plan"""

    gpu_memory: Annotated[
        Text | None,
        option(
            "Plan for a card of this size for each rank, such as 24GiB, or 24GiB,16GiB rank by rank. "
            "Default: this machine's cards, or else its CPU."
        ),
    ] = None
    json: Annotated[bool, option("Print one JSON object, with sizes in bytes.")] = False


class BatchConfig(Options, frozen=True, kw_only=True):
    """Only for cypris run-batch"""

    input_file: Annotated[Text, option("Requests in OpenAI's batch format, or - for standard input.", "-i")]
    output_file: Annotated[Text, option("The results, or - for standard output. A file is resumed.", "-o")]
    overwrite: Annotated[bool, option("Replace what the output file holds, rather than resume.")] = False
    retry_failed: Annotated[bool, option("When resuming, run the lines whose results are errors again.")] = False
    response_role: ResponseRole = "assistant"
    return_tokens_as_token_ids: TokensAsIds = False


class ClientConfig(Options, frozen=True, kw_only=True):
    """Only for cypris chat and cypris complete"""

    url: Annotated[Text, option("The server, with or without /v1.")] = "http://127.0.0.1:2242"
    model_name: Annotated[Text | None, option("The model to ask. Default: the first that the server lists.")] = None
    api_key: Annotated[
        str | None, option("The server's key.", env=("APHRODITE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY"))
    ] = None
    quick: Annotated[str | None, option("Answer this text, and exit. - is all of standard input.", "-q")] = None
    max_tokens: Annotated[
        Positive | None, option("The longest reply. Default: 256 for complete, and the rest of the context for chat.")
    ] = None
    temperature: Annotated[Annotated[float, Meta(ge=0)] | None, option("Default: the server's.")] = None


class ChatConfig(Options, frozen=True, kw_only=True):
    """Only for cypris chat"""

    system_prompt: Annotated[str | None, option("The system message that opens the conversation.")] = None


class FileConfig(Options, frozen=True, kw_only=True):
    """Configuration file"""

    config: Annotated[Text | None, option("A YAML file of options, flat or in sections.")] = None


class LogConfig(Options, frozen=True, kw_only=True):
    """Logging"""

    logging_level: Annotated[LogLevel, option("How much to log.", env=("APHRODITE_LOGGING_LEVEL",))] = "info"
