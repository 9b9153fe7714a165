import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cypris_proto.config import ModelConfig
from cypris_workers import device


def test_a_ranks_card_is_current_in_its_later_threads_too(monkeypatch):
    cuda = threading.local()  # As CUDA keeps it.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(cuda, "index", index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(cuda, "index", 0))
    try:
        assert device.choose_device(ModelConfig(model="any"), local_rank=6) == torch.device("cuda", 2)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(torch.cuda.current_device).result() == 2
    finally:
        threading.setprofile(None)


@pytest.mark.parametrize(("cores", "shares"), [(8, [3, 3, 2]), (2, [1, 1, 1])])
def test_ranks_divide_the_cores(cores, shares, monkeypatch):
    given = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(device, "usable_cores", lambda: cores)
    monkeypatch.setattr(torch, "set_num_threads", given.append)
    for rank in range(3):
        device.divide_cores(rank, 3)
    assert given == shares
