"""What the ranks would describe in a real start, on this machine's devices or on assumed cards."""

import msgspec
import torch
from msgspec.structs import replace

from cypris_proto.byte_sizes import show_size
from cypris_proto.config import ModelConfig
from cypris_proto.description import Device, Forecast, ModelDescription, RankDescription
from cypris_proto.errors import StartupError
from cypris_proto.launch import PlanLaunch
from cypris_workers.checkpoint.assumed import Assumed
from cypris_workers.checkpoint.base import Checkpoint
from cypris_workers.checkpoint.outline import outline_checkpoint
from cypris_workers.device import choose_device, describe_device, describe_host
from cypris_workers.loading.rank import open_rank
from cypris_workers.parallel.peers import Links, Peers
from cypris_workers.runner.memory import CUDA_CONTEXT
from cypris_workers.speculation.opening import Opener

AMPLE_HOST = Device("cpu", "an assumed host", "an assumed host", 2**53, 2**53)


def forecast(launch: PlanLaunch) -> Forecast:
    devices, host = (_assumed_cards(launch), AMPLE_HOST) if launch.card_bytes else (_real(launch), describe_host())
    outlines: dict[bytes, Checkpoint] = {}

    def outline_once(options: ModelConfig) -> Checkpoint:
        if (key := msgspec.json.encode(options)) not in outlines:
            outlines[key] = outline_checkpoint(options)
        return outlines[key]

    models = [_describe(launch, outline_once, rank, devices, host) for rank in range(launch.parallel.ranks)]
    ranks = [model.ranks[0] for model in models]
    ranks = [_less_contexts(rank, ranks) for rank in ranks]
    return Forecast(replace(models[0], ranks=ranks), assumed_weights=isinstance(outline_once(launch.model), Assumed))


def _assumed_cards(launch: PlanLaunch) -> list[Device]:
    return [
        Device("cuda", f"an assumed card of {show_size(size)}", f"card {number}", size, size)
        for number, size in enumerate(launch.card_bytes)
    ]


def _real(launch: PlanLaunch) -> list[Device]:
    """As they are without this process, which has to make a context on a card to see what is free."""
    if launch.model.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda, but there is no GPU here: plan for one with --gpu-memory 24GiB")
    count = 1 if launch.model.device == "cpu" else min(launch.parallel.ranks, max(1, torch.cuda.device_count()))
    devices = [describe_device(choose_device(launch.model, number)) for number in range(count)]
    return [replace(each, free_bytes=each.free_bytes + CUDA_CONTEXT * (each.kind == "cuda")) for each in devices]


def _describe(launch: PlanLaunch, opener: Opener, rank: int, devices: list[Device], host: Device) -> ModelDescription:
    peers, device = Peers(launch.parallel, rank), devices[rank % len(devices)]
    if len(devices) < launch.parallel.ranks:
        peers.links = Links(nccl=False)
    return open_rank(launch.model, launch.engine, peers, torch.device(device.kind), opener).describe(device, host)


def _less_contexts(rank: RankDescription, ranks: list[RankDescription]) -> RankDescription:
    contexts = sum(other.memory.context for other in ranks if other.device == rank.device)
    return replace(rank, device=replace(rank.device, free_bytes=rank.device.free_bytes - contexts))
