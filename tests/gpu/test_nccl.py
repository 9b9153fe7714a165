"""NCCL inside CUDA graphs, as far as one card can show it: in a group of one."""

import random
import subprocess
import sys

import pytest
import torch

from cypris_proto.config import ParallelConfig
from cypris_proto.sampling import Sampling
from cypris_workers.layers.splitting import Splittable
from cypris_workers.parallel.connect import Rendezvous, connect
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.launching.graphs import Graphs
from tests.support import local_engine
from tests.support.loaded import open_loader
from tests.support.local_engine import LocalEngine
from tests.support.models import VOCAB, write_tiny_model

pytestmark = pytest.mark.gpu

PROMPTS = [random.Random(length).choices(range(VOCAB), k=length) for length in (70, 1, 30)]
SCORED = Sampling(temperature=0, logprobs=5, prompt_logprobs=5)


def split_in_one(*arguments, **options):
    """A loader whose layers make every exchange that those of a larger stage do."""
    loader = open_loader(*arguments, **options)
    for layer in loader.shard.model.modules():
        if isinstance(layer, Splittable):
            layer.split(loader.setup.share, loader.peers)
    return loader


def run_with_nccl(folder):

    expected = LocalEngine(folder).generate(PROMPTS, 12, SCORED)
    connect(peers := Peers(ParallelConfig(), 0), torch.device("cuda"), Rendezvous(), nccl=True)
    assert torch.distributed.get_backend(peers.links.stage) == "nccl"

    captured = []

    def noting(call):
        def noted(*arguments, **options):
            captured.extend([call.__name__] * torch.cuda.is_current_stream_capturing())
            return call(*arguments, **options)

        return noted

    for name in ("all_reduce", "all_gather_into_tensor", "broadcast"):
        setattr(torch.distributed, name, noting(getattr(torch.distributed, name)))
    local_engine.open_loader = split_in_one
    assert LocalEngine(folder, peers=peers).generate(PROMPTS, 12, SCORED) == expected

    tokens, graphs = torch.zeros(4, dtype=torch.int32, device="cuda"), Graphs()

    def count(step):
        peers.broadcast(tokens.add_(step))

    graphs.capture(count, 1)
    graphs.run(count, 1)
    assert tokens.tolist() == [2] * 4 and set(captured) == {"all_reduce", "all_gather_into_tensor", "broadcast"}


def test_a_model_replays_its_exchanges_from_graphs(tmp_path):
    """In a process of its own, since there is no way back from connecting."""
    write_tiny_model(tmp_path)
    script = f"import os; from tests.gpu.test_nccl import run_with_nccl; run_with_nccl({str(tmp_path)!r}); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
