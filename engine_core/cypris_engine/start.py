"""Takes the ranks through their start, a phase at a time.

Ranks meet only after the core has heard from all of them, so none waits in an exchange for another's download,
disk or compiler.
"""

import contextlib
import importlib.util
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from cypris_engine.adapters import AdapterRegistry
from cypris_engine.frontends import ChangeError
from cypris_engine.memory_plan import plan_sizes
from cypris_engine.node import LocalNode, poll
from cypris_engine.workers import Workers
from cypris_proto.description import ModelDescription, Sizes, TextInterface
from cypris_proto.engine_messages import LoadAdapter
from cypris_proto.errors import StartupError
from cypris_proto.launch import EngineLaunch, NodeLaunch
from cypris_proto.worker_messages import AdapterRead, Allocate, Connect, Described, Loaded, Opened, Ready, WarmUp

log = logging.getLogger(__name__)


class Started(NamedTuple):
    launch: EngineLaunch
    names: list[str]
    model: ModelDescription
    text: TextInterface
    sizes: Sizes
    workers: Workers
    adapters: AdapterRegistry


@contextlib.contextmanager
def started_workers(launch: EngineLaunch) -> Iterator[Workers]:
    everyone = NodeLaunch(launch.logging, launch.model, launch.engine, launch.parallel, 0, launch.parallel.ranks)
    if launch.parallel.distributed_executor_backend == "mp":
        with contextlib.closing(LocalNode(everyone)) as node:
            yield Workers(launch.parallel, [node])
        return
    if not importlib.util.find_spec("ray"):
        raise StartupError("--distributed-executor-backend ray needs Ray: pip install 'cypris[ray]'")
    from cypris_engine.cluster.placement import ray_nodes  # Ray is slow to import.

    with ray_nodes(everyone) as nodes:
        yield Workers(launch.parallel, nodes)


def start_model(launch: EngineLaunch, workers: Workers, adapter_ids: Iterator[int]) -> Started:
    model, text = describe_model(workers)
    log.info(
        "%s is a %s, run in %s on %s.", launch.model.model, model.architecture, model.dtype, model.ranks[0].device.name
    )
    if defaults := text.sampling_defaults:
        log.info("Sampling defaults from the model: %s", ", ".join(f"{k}={v:g}" for k, v in defaults.items()))
    sizes = plan_sizes(launch.engine, launch.parallel, model)
    names = list(launch.model.served_model_name or [launch.model.model])
    adapters = AdapterRegistry(launch.engine.adapters, names, sizes.max_model_len, launch.parallel.ranks, adapter_ids)
    for source in launch.engine.adapters.named():  # Before any weight is read, so that a bad name fails at once.
        try:
            adapters.load(LoadAdapter(source), None)
        except ChangeError as error:
            raise StartupError(f"cannot serve the adapter {source.name!r}: {error}") from None
    _load_weights(workers, sizes)
    _read_adapters(workers, adapters)
    return Started(launch, names, model, text, sizes, workers, adapters)


def describe_model(workers: Workers) -> tuple[ModelDescription, TextInterface]:
    opened = workers.gather(Opened, "while opening the model")
    workers.send(Connect(opened[0].rendezvous, _can_use_nccl(opened)))
    described = workers.gather(Described, "while connecting to the others")
    first, ranks = described[0], [rank for each in described for rank in each.description.ranks]
    assert first.text
    return msgspec.structs.replace(first.description, ranks=ranks), first.text


def _load_weights(workers: Workers, sizes: Sizes) -> None:
    workers.send(Allocate(sizes))
    workers.gather(Loaded, "while loading")
    workers.send(WarmUp())
    workers.gather(Ready, "while warming up")


def _read_adapters(workers: Workers, adapters: AdapterRegistry) -> None:
    while adapters.loads:
        while workers.has_room() and (order := adapters.next_order(time.monotonic())):
            workers.send(order)
        for read in workers.results(poll(workers.sources(), workers.seconds_to_look())):
            assert isinstance(read, AdapterRead)
            if (load := adapters.take(read, time.monotonic())) and load.fault:
                raise StartupError(load.fault)


def _can_use_nccl(opened: list[Opened]) -> bool:
    cards = [each.card for each in opened]
    if not any(cards):
        return False
    if None in cards:
        raise StartupError(f"rank {cards.index(None)} sees no GPU, while others do: give it one, or use --device cpu")
    if shared := len(set(cards)) < len(cards):
        log.warning(
            "There are %d ranks for %d GPU(s). Ranks that share a card divide its memory share, and all exchange "
            "through host memory (gloo) and run without CUDA graphs, which is slower than fewer ranks.",
            len(cards),
            len(set(cards)),
        )
    return not shared
