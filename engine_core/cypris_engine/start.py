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

from msgspec.structs import replace

from cypris_engine.adapters.registry import AdapterRegistry
from cypris_engine.frontends.connections import ChangeError
from cypris_engine.planning.memory_plan import plan_sizes
from cypris_engine.ranks.node import LocalNode, poll
from cypris_engine.ranks.workers import Workers
from cypris_proto.adapters import AdapterSource
from cypris_proto.config import AdapterConfig
from cypris_proto.description import ModelDescription, Sizes, TextInterface
from cypris_proto.engine_messages import LoadAdapter
from cypris_proto.errors import StartupError
from cypris_proto.launch import EngineLaunch, NodeLaunch
from cypris_proto.worker_messages import AdapterRead, Allocate, Connect, Described, Loaded, Opened, Ready, WarmUp

log = logging.getLogger(__name__)


class Started(NamedTuple):
    launch: EngineLaunch  # For a restart, which must not need the files of the adapters that were named.
    names: list[str]
    model: ModelDescription
    text: TextInterface
    sizes: Sizes
    workers: Workers
    adapters: AdapterRegistry

    @property
    def max_logprobs(self) -> int:
        return min(self.launch.engine.max_logprobs, self.text.vocab_size)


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


def model_names(launch: EngineLaunch) -> list[str]:
    return list(launch.model.served_model_name or [launch.model.model])


def start_model(launch: EngineLaunch, workers: Workers, adapter_ids: Iterator[int]) -> Started:
    model, text, limits = describe_model(workers)
    log.info(
        "%s is a %s, run in %s on %s.", launch.model.model, model.architecture, model.dtype, model.ranks[0].device.name
    )
    if defaults := text.sampling_defaults:
        log.info("Sampling defaults from the model: %s", ", ".join(f"{k}={v:g}" for k, v in defaults.items()))
    sizes = plan_sizes(launch.engine, launch.parallel, model)
    adapters = _registry(launch, sizes, adapter_ids, launch.engine.adapters.named())  # A bad name fails at once.
    _load_weights(workers, sizes)
    if fault := next(_read_adapters(workers, adapters), None):
        raise StartupError(fault)
    workers.set_deadline()
    if limits:
        launch = replace(launch, engine=replace(launch.engine, adapters=_without_named(limits)))
    return Started(launch, model_names(launch), model, text, sizes, workers, adapters)


def restart_model(earlier: Started, workers: Workers, adapter_ids: Iterator[int]) -> Started:
    """With the earlier sizes: a new plan would count what the lost workers have yet to free as taken."""
    launch, sizes = earlier.launch, earlier.sizes
    workers.set_deadline()
    model, text, _ = describe_model(workers)
    if _needs(model) != _needs(earlier.model):  # Its files have changed, or Ray has found other cards.
        sizes = plan_sizes(launch.engine, launch.parallel, model)
    adapters = _registry(launch, sizes, adapter_ids, [each.source for each in earlier.adapters.served.values()])
    _load_weights(workers, sizes)
    for fault in _read_adapters(workers, adapters):
        log.warning("An adapter is left out: %s", fault)
    return Started(launch, earlier.names, model, text, sizes, workers, adapters)


def describe_model(workers: Workers) -> tuple[ModelDescription, TextInterface, AdapterConfig | None]:
    opened = workers.gather(Opened, "while opening the model")
    workers.send(Connect(opened[0].rendezvous, _can_use_nccl(opened)))
    described = workers.gather(Described, "while connecting to the others")
    first, ranks = described[0], [rank for each in described for rank in each.description.ranks]
    assert first.text
    return replace(first.description, ranks=ranks), first.text, first.adapters


def _without_named(options: AdapterConfig) -> AdapterConfig:
    """The same room for adapters, with none to load."""
    return replace(
        options,
        enable_lora=bool(options.lora_slots),
        max_loras=options.lora_slots or None,
        enable_prompt_adapter=bool(options.soft_prompt_slots),
        lora_modules=(),
        prompt_adapters=(),
    )


def _needs(model: ModelDescription) -> object:
    """All that a plan rests on, but for the memory that is in use at the moment."""
    ranks = [(replace(rank.memory, context=0), rank.device.total_bytes) for rank in model.ranks]
    return ranks, model.layer_groups, model.default_length, model.longest_length


def _registry(launch: EngineLaunch, sizes: Sizes, ids: Iterator[int], sources: list[AdapterSource]) -> AdapterRegistry:
    names, ranks = model_names(launch), launch.parallel.ranks
    adapters = AdapterRegistry(launch.engine.adapters, names, sizes.max_model_len, ranks, ids)
    for source in sources:
        try:
            adapters.load(LoadAdapter(source), None)
        except ChangeError as error:
            raise StartupError(f"cannot serve the adapter {source.name!r}: {error}") from None
    return adapters


def _load_weights(workers: Workers, sizes: Sizes) -> None:
    workers.send(Allocate(sizes))
    workers.gather(Loaded, "while loading")
    workers.send(WarmUp())
    workers.gather(Ready, "while warming up")


def _read_adapters(workers: Workers, adapters: AdapterRegistry) -> Iterator[str]:
    """Yields the faults."""
    while adapters.loads:
        while workers.has_room() and (order := adapters.next_order(time.monotonic())):
            workers.send(order)
        for read in workers.results(poll(workers.sources(), workers.seconds_to_look())):
            assert isinstance(read, AdapterRead)
            if (load := adapters.take(read, time.monotonic())) and load.fault:
                yield load.fault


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
