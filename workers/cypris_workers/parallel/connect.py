"""Joins the ranks into torch.distributed's groups."""

import os
import socket
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from cypris_proto.errors import StartupError
from cypris_proto.worker_messages import Address
from cypris_workers.parallel.peers import Links, Peers, blaming_peers

# The operator's own values win.
DEFAULTS = {
    "NCCL_RUNTIME_CONNECT": "0",  # Allocate every algorithm's buffers now, not at first use or during a capture.
    "NCCL_RAS_ENABLE": "0",  # It listens on a fixed port.
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # The core watches the ranks.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # It would query the store every second.
}
TRIAL_ELEMENTS = (8, 1 << 20)  # NCCL picks its protocol by size.


class Rendezvous:
    """The first rank's store, where the others find it. `host` is its address if some are on other machines."""

    def __init__(self, host: str | None = None) -> None:
        self.address: Address
        if host is None:  # A nameless file needs no port, and spares each rank the DNS lookup of torch's client.
            self._fd = os.memfd_create("cypris-rendezvous")
            self.address = os.path.join(os.path.realpath("/proc/self/fd"), str(self._fd))
        else:  # Left to itself, the store would listen on every interface.
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
            self.address = host, listener.getsockname()[1]
            self._fd = listener.detach()

    def open_store(self, timeout: timedelta) -> Store:
        if isinstance(self.address, str):
            return _join_store(self.address, timeout)
        return TCPStore(
            *self.address, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=self._fd
        )


def connect(
    peers: Peers, device: torch.device, meeting: Rendezvous | Address, nccl: bool, interface: str = "lo"
) -> None:
    """Sets `peers.links`. All ranks call it together, the first with its rendezvous and the others with the address.

    A world of one gets a stage of one. There is no way back: a worker ends by exiting, since tearing down a
    communicator waits for its peers and for the graphs that hold it.
    """
    for name, value in (DEFAULTS | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}).items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # torch 2.11 lacks its successor.
    # Only a backstop: the core gives up first, because it can tell who is at fault, and sees into graphs' waits too.
    timeout = timedelta(seconds=2 * peers.config.rank_timeout + 60)
    with blaming_peers("connecting to the other ranks"):
        store = meeting.open_store(timeout) if isinstance(meeting, Rendezvous) else _join_store(meeting, timeout)
        dist.init_process_group("gloo", store=store, rank=peers.rank, world_size=peers.config.ranks, timeout=timeout)
        peers.links = _make_links(peers, nccl, timeout)
        _try_exchanges(peers, device)
        dist.barrier()  # Ranks that share a card measure it only once all have made their contexts and buffers.


def _join_store(address: Address, timeout: timedelta) -> Store:
    store = FileStore(address) if isinstance(address, str) else TCPStore(*address, timeout=timeout)
    store.set_timeout(timeout)
    return store


def _make_links(peers: Peers, nccl: bool, timeout: timedelta) -> Links:
    """Groups are bound to no device, so NCCL makes a communicator at first use, and one for each pair that sends."""

    def own_group(groups: list[list[int]], backend: str) -> dist.ProcessGroup | None:
        """Every rank must make every group, in the same order."""
        made = [dist.new_group(members, timeout, backend) for members in groups]
        return next((group for group, members in zip(made, groups, strict=True) if peers.rank in members), None)

    ranks, width, backend = list(range(peers.config.ranks)), peers.width, "nccl" if nccl else "gloo"
    stages = [ranks[first : first + width] for first in ranks[::width]]
    if peers.stages == 1:  # Each gloo group has a thread that wakes 100 times a second, so none is made twice.
        return Links(nccl, own_group(stages, backend) if nccl else dist.group.WORLD)
    return Links(
        nccl,
        stage=own_group(stages, backend) if width > 1 else None,
        pipeline=own_group([ranks[index::width] for index in range(width)], backend),
        feedback=own_group([[*stages[0], peers.config.sampling_rank]], "gloo"),
    )


def _try_exchanges(peers: Peers, device: torch.device) -> None:
    """In a step's order. NCCL cannot set anything up during a capture, and its buffers must exist before the plan."""
    for elements in TRIAL_ELEMENTS:
        blocks = torch.full((peers.width, -(-elements // peers.width)), float(peers.is_first), device=device)
        if not peers.is_first:
            peers.receive(blocks)
        peers.all_reduce(blocks).sub_(peers.width - 1)
        peers.all_gather(blocks)
        peers.broadcast(blocks)
        if not peers.is_last:
            peers.send_on(blocks)
        if not (blocks == 1).all():
            raise StartupError("numbers arrive changed from the other cards: try NCCL_P2P_DISABLE=1")
    del blocks
    peers.feed_back(torch.zeros(1, dtype=torch.int32))()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
