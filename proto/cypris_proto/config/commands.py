"""The options of single commands, and those that all share."""

from typing import Annotated, Literal

from msgspec import Meta

from cypris_proto.config.fields import Options, Positive, Text, option
from cypris_proto.config.server import MediaDomains, Replicas, ResponseRole, TokensAsIds, check_media_domains

LogLevel = Literal["debug", "info", "warning", "error"]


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


class ProbeConfig(Options, frozen=True, kw_only=True):
    """Only for cypris probe"""

    ready: Annotated[bool, option("Ask whether the engine serves its model, and not only whether it answers.")] = False
    probe_timeout: Annotated[Annotated[float, Meta(gt=0, le=10**6)], option("Seconds to wait for the answer.")] = 3
    data_parallel_size: Replicas = 1


class BatchConfig(Options, frozen=True, kw_only=True):
    """Only for cypris run-batch"""

    input_file: Annotated[Text, option("Requests in OpenAI's batch format, or - for standard input.", "-i")]
    output_file: Annotated[Text, option("The results, or - for standard output. A file is resumed.", "-o")]
    overwrite: Annotated[bool, option("Replace what the output file holds, rather than resume.")] = False
    retry_failed: Annotated[bool, option("When resuming, run the lines whose results are errors again.")] = False
    allowed_media_domains: MediaDomains = ()
    response_role: ResponseRole = "assistant"
    return_tokens_as_token_ids: TokensAsIds = False

    def __post_init__(self) -> None:
        check_media_domains(self.allowed_media_domains)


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
    log_format: Annotated[Literal["text", "json"], option("json writes each line of the log as one object.")] = "text"

    @property
    def is_loud(self) -> bool:
        return self.logging_level in ("debug", "info")
