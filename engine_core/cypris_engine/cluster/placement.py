"""Reserves room for the ranks on a Ray cluster, and starts a relay on each node that gets some."""

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
import zmq
from msgspec.structs import replace
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cypris_engine.cluster.layout import lay_out
from cypris_engine.cluster.paths import with_absolute_paths
from cypris_engine.cluster.relay import Relay
from cypris_engine.cluster.remote_node import RemoteNode
from cypris_engine.cluster.session import ray_session
from cypris_proto.config import ParallelConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint, NodeLaunch
from cypris_proto.node_messages import StartRanks

log = logging.getLogger(__name__)

SETTLE_SECONDS = 3  # Ray's counts lag behind a node that has just joined, or a server that has just stopped.
RESERVE_SECONDS = 30
FORWARDED = (
    "HF_",
    "HUGGING_FACE_",
    "MODELSCOPE_",
    "NCCL_",
    "TORCH_NCCL_",
    "GLOO_",
    "PYTORCH_",
    "TRITON_",
    "OMP_NUM_THREADS",
)


class Place(NamedTuple):
    node_id: str
    name: str
    host: str
    ranks: int


@contextlib.contextmanager
def ray_nodes(everyone: NodeLaunch) -> Iterator[list[RemoteNode]]:
    with ray_session(everyone.rank_count), contextlib.ExitStack() as stack:
        device = everyone.model.device
        resource = "GPU" if device == "cuda" or (device == "auto" and ray.cluster_resources().get("GPU")) else "CPU"
        places = _choose_places(everyone.parallel, resource)
        relays = _start_relays(places, resource)  # Ray ends them once nothing refers to them.
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        stack.callback(context.destroy, 0)
        everyone = with_absolute_paths(everyone)
        model = replace(everyone.model, device="cuda" if resource == "GPU" else "cpu")
        nodes, first_rank = [], 0
        for place, relay in zip(places, relays, strict=True):
            host = place.host if len(places) > 1 else None
            launch = replace(everyone, model=model, first_rank=first_rank, rank_count=place.ranks, host=host)
            nodes.append(_connect(place, relay, launch, context))
            first_rank += place.ranks
        log.info("Ray placed %s.", ", ".join(f"ranks {list(node.ranks)} on {node.name}" for node in nodes))
        yield nodes


def _choose_places(parallel: ParallelConfig, resource: str) -> list[Place]:
    own, deadline = ray.get_runtime_context().get_node_id(), time.monotonic() + SETTLE_SECONDS
    while True:
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        available = available_resources_per_node()
        own_first = sorted(nodes, key=lambda node: (node != own, _name(nodes[node])))
        free = {node: int(available.get(node, {}).get(resource, 0)) for node in own_first}
        if counts := lay_out(free, parallel.ranks, parallel.tensor_parallel_size):
            return [Place(n, _name(nodes[n]), nodes[n]["NodeManagerAddress"], count) for n, count in counts.items()]
        if time.monotonic() > deadline:
            has = (f"{free[n]} of {nodes[n]['Resources'].get(resource, 0):g} on {_name(nodes[n])}" for n in free)
            raise StartupError(
                f"{parallel.ranks} rank(s) need a {resource} each, and the Ray cluster has {sum(free.values())} free "
                f"({', '.join(has)}): add nodes, or lower --tensor-parallel-size or --pipeline-parallel-size"
            )
        time.sleep(0.2)


def _name(node: dict[str, Any]) -> str:
    return f"node {node['NodeName'] or node['NodeManagerAddress']}"


def _start_relays(places: list[Place], resource: str) -> list[Any]:
    """A node's cards form one bundle, so Ray shows them all to its relay, and NCCL can reach from one to another."""
    bundles = [{resource: place.ranks} for place in places]
    selectors = [{"ray.io/node-id": place.node_id} for place in places]
    group = ray.util.placement_group(bundles, bundle_label_selector=selectors)
    if not group.wait(RESERVE_SECONDS):
        raise StartupError(
            f"Ray did not reserve the {resource}s in {RESERVE_SECONDS} s: another job may have taken them"
        )
    return [
        ray.remote(Relay)
        .options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        .remote()
        for index, bundle in enumerate(bundles)
    ]


def _connect(place: Place, relay: Any, launch: NodeLaunch, context: zmq.Context[zmq.Socket[bytes]]) -> RemoteNode:
    key = secrets.token_hex()
    try:
        address = ray.get(
            relay.listen.remote(place.host, key), timeout=max(RESERVE_SECONDS, launch.parallel.rank_timeout)
        )
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise StartupError(f"cannot start on {place.name}, which needs this release of Cypris too: {cause}") from None
    relay.run.remote()
    environment = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED)}
    return RemoteNode(place.name, context, Endpoint(address, key), StartRanks(launch, environment))
