"""`cypris plan`."""

import argparse
import logging

from cypris.cli.engine_options import read_engine_options, read_replicas
from cypris.cli.flags import read_group
from cypris.cli.parsing import RUN_GROUPS, parse
from cypris.supervisor.shares import divide_machine
from cypris_proto.byte_sizes import parse_size
from cypris_proto.config import HttpConfig, LogConfig, PlanConfig, ServiceConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import PlanLaunch
from cypris_proto.logs import configure_logging
from cypris_proto.process import Child

log = logging.getLogger(__name__)


def plan(parser: argparse.ArgumentParser, words: list[str]) -> int:
    arguments = parse(parser, words, [PlanConfig, *RUN_GROUPS])
    logs, options = read_group(arguments, LogConfig), read_group(arguments, PlanConfig)
    configure_logging("cypris", logs)
    model, engine, parallel = read_engine_options(arguments)
    for group in (HttpConfig, ServiceConfig):  # A value that `cypris run` would refuse is refused here too.
        read_group(arguments, group)
    if options.gpu_memory and model.device == "cpu":
        raise StartupError("--gpu-memory plans for a card, but --device is cpu")
    if parallel.distributed_executor_backend == "ray" and not options.gpu_memory and model.device != "cpu":
        raise StartupError("the cards of a Ray cluster cannot be seen from here: give their size with --gpu-memory")
    cards = _card_bytes(options.gpu_memory, parallel.ranks) if options.gpu_memory else []
    if (replicas := read_replicas(arguments).data_parallel_size) > 1:
        if not cards or parallel.distributed_executor_backend == "ray":
            divide_machine(replicas, model, parallel)
        log.warning("This plan is for one replica. Each of the %d takes as much, of the host's memory too.", replicas)
    planner = Child("planner", "cypris_engine.planning", PlanLaunch(logs, model, engine, parallel, cards, options.json))
    if (status := planner.wait()) < 0:
        raise StartupError(planner.obituary())
    return status


def _card_bytes(given: str, ranks: int) -> list[int]:
    sizes = [parse_size(size, "--gpu-memory") for size in given.split(",")]
    if len(sizes) not in (1, ranks):
        raise StartupError(f"--gpu-memory has {len(sizes)} sizes: give one, or one for each rank (there are {ranks})")
    return sizes * (ranks // len(sizes))
