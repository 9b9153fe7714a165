"""What each service is told when its process starts."""

from pathlib import Path
from typing import Literal, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from cypris_proto.config import EngineConfig, HttpConfig, LogConfig, ModelConfig, Options, ParallelConfig
from cypris_proto.engine_messages import LoadModel, UnloadModel
from cypris_proto.errors import StartupError

Group = TypeVar("Group", bound=Options)
Listens = Literal["at once", "once welcomed", "once all serve"]

# They describe the server and its machines, so a model that is loaded later gets them from the command line.
LASTING_OPTIONS = (
    "device",
    "download_dir",
    "use_modelscope",
    "metrics_prefix",
    "disable_log_stats",
    "max_waiting_requests",
    "distributed_executor_backend",
    "rank_timeout",
)


class Endpoint(Struct, frozen=True):
    address: str
    key: str | None = None
    temporary: bool = False  # The socket's folder was made for this run. The parent removes it, or its orphans do.

    def temporary_folders(self) -> list[Path]:
        return [Path(self.address.removeprefix("ipc://")).parent] if self.temporary else []


class Launch(Struct, frozen=True):
    logging: LogConfig

    def log_name(self, service: str) -> str:
        return service

    def temporary_folders(self) -> list[Path]:
        """The parent's, which this process removes if the parent is killed."""
        return []


class FrontendLaunch(Launch, frozen=True):
    http: HttpConfig
    endpoints: list[Endpoint]
    listener_fd: int
    listens: Listens = "at once"  # With regard to its engines.

    def temporary_folders(self) -> list[Path]:
        return [folder for endpoint in self.endpoints for folder in endpoint.temporary_folders()]


class EngineLaunch(Launch, frozen=True):
    model: ModelConfig
    engine: EngineConfig
    parallel: ParallelConfig
    endpoint: Endpoint
    name: str = "0"
    replica: int = 0  # Its number among those of one command, whose random streams differ by it.
    most_restarts: int = 0  # Of its workers, in a row.
    switch: LoadModel | UnloadModel | None = None  # An admin's last, in the life before a restart.

    def temporary_folders(self) -> list[Path]:
        return self.endpoint.temporary_folders()

    def log_name(self, service: str) -> str:
        return f"{service} {self.replica}" if self.replica else service

    def with_model(self, model: ModelConfig, engine: EngineConfig, parallel: ParallelConfig) -> Self:
        """For a model that an admin loads. Call it on the launch that the server was started with."""
        if model.trust_remote_code and not self.model.trust_remote_code:
            raise StartupError("trust_remote_code needs a server that was started with --trust-remote-code")
        return replace(
            self,
            model=_inherit(model, self.model),
            engine=_inherit(engine, self.engine),
            parallel=_inherit(parallel, self.parallel),
        )


def _inherit(group: Group, first: Group) -> Group:
    return replace(group, **{name: getattr(first, name) for name in LASTING_OPTIONS if name in group.__struct_fields__})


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


class AdaptersLaunch(Launch, frozen=True):
    """Write random LoRA adapters for benchmarks."""

    shape: str
    folder: str
    count: int
    rank: int
