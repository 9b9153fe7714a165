"""The engine's memory, its batches and its ranks."""

from typing import Annotated, Literal

from msgspec import Meta

from cypris_proto.byte_sizes import parse_size
from cypris_proto.config.adapters import AdapterConfig
from cypris_proto.config.fields import MOST_RANKS, Options, Positive, RankCount, Text, option
from cypris_proto.config.speculation import SpeculationConfig
from cypris_proto.errors import StartupError

MOST_GIBIBYTES = 2**20

Gibibytes = Annotated[float, Meta(ge=0, le=MOST_GIBIBYTES)]


# Defaults are not sent, so an engine of an earlier release refuses an admin's model only for an option that is used.
class EngineConfig(Options, frozen=True, kw_only=True, omit_defaults=True):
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
    max_waiting_requests: Annotated[
        Positive, option("With so many waiting, new clients get 429. Each choice counts as one.")
    ] = 4096
    single_user_mode: Annotated[bool, option("Run one request at a time, with KV pages for one context.")] = False
    max_num_batched_tokens: Annotated[
        Positive | None, option("Tokens in one step. Default: 2048 on a GPU, 512 on a CPU.")
    ] = None
    enable_prefix_caching: Annotated[
        bool, option("Let requests reuse the KV pages of earlier ones that began alike.", "--context-shift")
    ] = True
    enforce_eager: Annotated[bool, option("Run without CUDA graphs.")] = False
    deterministic: Annotated[
        bool,
        option(
            "Make a request's tokens independent of its neighbours, of chunking and of cache hits, bit for bit. "
            "It costs some speed."
        ),
    ] = False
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

    def step_tokens(self, device_kind: str, least: int = 0) -> int:
        return self.max_num_batched_tokens or max(least, 2048 if device_kind == "cuda" else 512)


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
        Annotated[float, Meta(gt=0, le=10**6)],
        option(
            "Seconds without progress after which the workers are restarted. After a fifth of them the server is "
            "not ready. A lone rank that computes on a CPU gets about four times as long."
        ),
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
