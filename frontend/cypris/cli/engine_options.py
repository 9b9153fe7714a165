"""Turns parsed flags into the three configs that an engine starts from."""

import argparse
import logging

from msgspec.structs import replace

from cypris.cli.adapter_options import ADAPTER_SWITCHES, read_adapters
from cypris.cli.flags import Given, build_group, find_given, flags_of
from cypris.cli.legacy import check_legacy_flags, drop_off, is_off
from cypris.cli.model_options import FOR_POOLING_AND_IMAGES, read_model
from cypris.cli.speculation_options import SPECULATION_SWITCHES, read_speculation
from cypris_proto.config import (
    AdapterConfig,
    EngineConfig,
    ModelConfig,
    Options,
    ParallelConfig,
    ReplicaConfig,
    SpeculationConfig,
)
from cypris_proto.errors import StartupError

ENGINE_GROUPS = (ModelConfig, EngineConfig, ParallelConfig, AdapterConfig, SpeculationConfig)
FEATURE_FLAGS = (
    *flags_of(AdapterConfig),
    *flags_of(SpeculationConfig),
    *(flag for flag in flags_of(ModelConfig) if flag.field in FOR_POOLING_AND_IMAGES),
)

log = logging.getLogger(__name__)


def read_engine_options(
    arguments: argparse.Namespace, *, environment: bool = True
) -> tuple[ModelConfig, EngineConfig, ParallelConfig]:
    def given(group: type[Options]) -> dict[str, Given]:
        return find_given(arguments, group, environment=environment)

    idle: list[str] = []
    parallel = _read_parallel(given(ParallelConfig))
    adapters = read_adapters(given(AdapterConfig), idle)
    speculation = read_speculation(given(SpeculationConfig), parallel, idle)
    if notice := check_legacy_flags(arguments, lora=adapters.lora_slots > 0, speculation=speculation.drafts > 0):
        log.info("%s", notice)
    model, engine = read_model(arguments, given(ModelConfig), idle), build_group(EngineConfig, given(EngineConfig))
    if idle:
        log.warning("These have no effect: %s.", "; ".join(idle))
    for source in adapters.named():
        if source.name in (model.served_model_name or (model.model,)):
            raise StartupError(f"an adapter is named {source.name!r}, as the model is (see --served-model-name)")
    return model, replace(engine, adapters=adapters, speculation=speculation), parallel


def _read_parallel(given: dict[str, Given]) -> ParallelConfig:
    """A layer split in the environment is meant for runs with several stages."""
    if (split := given.get("pipeline_layers")) and split.is_variable:
        unsplit = build_group(ParallelConfig, {field: each for field, each in given.items() if each is not split})
        if unsplit.pipeline_parallel_size == 1:
            return unsplit
    return build_group(ParallelConfig, given)


def read_replicas(arguments: argparse.Namespace) -> ReplicaConfig:
    given = find_given(arguments, ReplicaConfig)
    drop_off(given, ["data_parallel_size"])
    return build_group(ReplicaConfig, given)


def read_lone_restarts(arguments: argparse.Namespace) -> int:
    """For the commands that have no use for replicas."""
    if (replicas := read_replicas(arguments)).data_parallel_size > 1:
        raise StartupError(
            f"--data-parallel-size {replicas.data_parallel_size} is for a server: "
            "divide the prompts among several programs, each with GPUs of its own"
        )
    return replicas.max_restarts


def add_feature_flags(parser: argparse.ArgumentParser) -> None:
    """For `cypris frontend`, so that it may share the tuning flags of its engine's command line."""
    hidden = parser.add_argument_group()
    for flag in FEATURE_FLAGS:
        count = "+" if flag.is_list else None
        hidden.add_argument(*flag.spellings, dest=flag.spellings[0], nargs=count, help=argparse.SUPPRESS)


def pass_over_engine_flags(arguments: argparse.Namespace) -> None:
    given = [flag for flag in FEATURE_FLAGS if not is_off(getattr(arguments, flag.spellings[0]) or "")]
    for flag in given:
        if flag.field in (*ADAPTER_SWITCHES, *SPECULATION_SWITCHES):
            raise StartupError(f"{flag.spellings[0]} is a flag of cypris engine, whose frontends follow it")
    if given:
        log.info("Ignoring %s (the engine's flags count).", ", ".join(flag.spellings[0] for flag in given))
    if notice := check_legacy_flags(arguments):
        log.info("%s", notice)
