"""What each service is told when its process starts."""

from msgspec import Struct

from cypris_proto.config import EngineConfig, HttpConfig, LogLevel, ModelConfig, ParallelConfig


class Endpoint(Struct, frozen=True):
    address: str
    key: str | None = None
    temporary: bool = False  # The socket's folder was made for this run; the engine removes it.


class Launch(Struct, frozen=True):
    logging_level: LogLevel

    def log_name(self, service: str) -> str:
        return service


class FrontendLaunch(Launch, frozen=True):
    http: HttpConfig
    endpoint: Endpoint
    listener_fd: int


class EngineLaunch(Launch, frozen=True):
    model: ModelConfig
    engine: EngineConfig
    parallel: ParallelConfig
    endpoint: Endpoint


class NodeLaunch(Launch, frozen=True):
    """The ranks of one machine."""

    model: ModelConfig
    engine: EngineConfig
    parallel: ParallelConfig
    first_rank: int
    rank_count: int
    host: str | None = None  # Its address, if there are other nodes.
    interface: str = "lo"  # The network interface that has it.

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.rank_count)


class WorkerLaunch(Launch, frozen=True):
    node: NodeLaunch
    rank: int
    steps_fd: int
    results_fd: int

    def log_name(self, service: str) -> str:
        return service if self.node.parallel.ranks == 1 else f"rank {self.rank}"


class PlanLaunch(Launch, frozen=True):
    model: ModelConfig
    engine: EngineConfig
    parallel: ParallelConfig
    card_bytes: list[int]  # An assumed card for each rank; or none, for this machine's devices.
    as_json: bool


class CheckpointLaunch(Launch, frozen=True):
    """Write a random checkpoint for benchmarks."""

    shape: str
    folder: str
    weight_format: str
