"""Every option, stated once. Flags, environment names and the reference page derive from these structs."""

from cypris_proto.config.adapters import AdapterConfig
from cypris_proto.config.commands import (
    BatchConfig,
    ChatConfig,
    ClientConfig,
    FileConfig,
    LogConfig,
    LogLevel,
    PlanConfig,
    ProbeConfig,
)
from cypris_proto.config.engine import MOST_GIBIBYTES, EngineConfig, ParallelConfig
from cypris_proto.config.fields import Options
from cypris_proto.config.model import ModelConfig, ReasoningParser, ToolCallParser
from cypris_proto.config.server import HttpConfig, LinkConfig, MediaConfig, ReplicaConfig, ServiceConfig
from cypris_proto.config.speculation import MOST_DRAFTS, NGRAM, SpeculationConfig

__all__ = [
    "MOST_DRAFTS",
    "MOST_GIBIBYTES",
    "NGRAM",
    "AdapterConfig",
    "BatchConfig",
    "ChatConfig",
    "ClientConfig",
    "EngineConfig",
    "FileConfig",
    "HttpConfig",
    "LinkConfig",
    "LogConfig",
    "LogLevel",
    "MediaConfig",
    "ModelConfig",
    "Options",
    "ParallelConfig",
    "PlanConfig",
    "ProbeConfig",
    "ReasoningParser",
    "ReplicaConfig",
    "ServiceConfig",
    "SpeculationConfig",
    "ToolCallParser",
]
