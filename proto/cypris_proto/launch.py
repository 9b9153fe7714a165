"""What each service is told when its process starts."""

from msgspec import Struct

from cypris_proto.config import EngineConfig, HttpConfig, LogLevel, ModelConfig


class Endpoint(Struct, frozen=True):
    address: str
    key: str | None = None
    temporary: bool = False  # The socket's folder was made for this run; the engine removes it.


class Launch(Struct, frozen=True):
    logging_level: LogLevel


class FrontendLaunch(Launch, frozen=True):
    http: HttpConfig
    endpoint: Endpoint
    listener_fd: int


class EngineLaunch(Launch, frozen=True):
    model: ModelConfig
    engine: EngineConfig
    endpoint: Endpoint


class WorkerLaunch(Launch, frozen=True):
    model: ModelConfig
    engine: EngineConfig
    steps_fd: int
    results_fd: int


class CheckpointLaunch(Launch, frozen=True):
    """Write a random checkpoint for benchmarks."""

    shape: str
    folder: str
    weight_format: str
