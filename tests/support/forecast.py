"""The workers' side of `cypris plan`, in this process."""

from cypris_proto.byte_sizes import GIB
from cypris_proto.config import EngineConfig, LogConfig, ModelConfig, ParallelConfig
from cypris_proto.launch import PlanLaunch
from cypris_workers.planning.forecast import forecast


def outline(model, width=1, deterministic=False, **options):
    options, parallel = ModelConfig(model=str(model), **options), ParallelConfig(tensor_parallel_size=width)
    engine = EngineConfig(deterministic=deterministic)
    return forecast(PlanLaunch(LogConfig(), options, engine, parallel, [24 * GIB] * width, False))
