"""What a cluster consists of and which of its processes were started, kept in a private folder."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from deploy.cluster.processes import Process

OPTION_PREFIXES = ("CYPRIS_", "APHRODITE_", "VLLM_", "HF_", "CUDA_VISIBLE_", "HIP_VISIBLE_")


def option_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(OPTION_PREFIXES)}


class ClusterError(Exception):
    """It is shown with no traceback."""


class Folders:
    def __init__(self, top: Path) -> None:
        self.running, self.logs = top / "running", top / "logs"  # Only the logs outlast the cluster.
        self.record, self.secret = self.running / "cluster.json", self.running / "engine.key"

    def log(self, service: str) -> Path:
        return self.logs / f"{service}.log"


@dataclass
class Service:
    name: str
    command: list[str]
    ready_url: str | None = None  # Answers once it is ready, which for nginx and a frontend takes a model.
    live_url: str | None = None  # Of those two: answers without a model too.
    probe: list[str] | None = None  # In place of a URL: a command that succeeds once it is ready.
    is_cypris: bool = False
    processes: list[Process] = field(default_factory=list)  # The one that was started, then its descendants.

    def is_alive(self) -> bool:
        return bool(self.processes) and self.processes[0].is_alive()


@dataclass
class Cluster:
    words: list[str]  # As for `cypris run`.
    url: str
    prometheus_url: str
    drain_seconds: float
    services: list[Service]
    variables: dict[str, str] = field(default_factory=option_variables)  # A revived frontend must keep its API key.

    @classmethod
    def read(cls, folders: Folders) -> Self | None:
        if not folders.record.exists():
            return None
        record = json.loads(folders.record.read_text())
        services = [Service(**each) for each in record.pop("services")]
        for service in services:
            service.processes = [Process(*process) for process in service.processes]
        return cls(**record, services=services)

    def write(self, folders: Folders) -> None:
        (draft := folders.record.with_suffix(".new")).write_text(json.dumps(asdict(self), indent=2))
        draft.replace(folders.record)
