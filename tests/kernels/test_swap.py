import torch

from cypris_kernels.swap import swap_pages_reference, swap_pages_triton
from cypris_workers.pinning import host_block


def test_pages_are_written_out_and_then_read_in():
    torch.manual_seed(0)
    cache = torch.randint(2**31, (3, 6, 5000), dtype=torch.int32)
    space = host_block(4 * 3 * 5000 * 4, cache.device).view(torch.int32).view(4, 3, 5000)
    space.copy_(torch.randint(2**31, space.shape, dtype=torch.int32))
    assert space.is_pinned() == cache.is_cuda
    expected_cache, expected_space = cache.clone(), space.to(cache.device, copy=True)
    expected_space[[0, 3]] = cache[:, [1, 5]].transpose(0, 1)
    expected_cache[:, [2, 5]] = space.to(cache.device)[[1, 2]].transpose(0, 1)
    swaps = torch.tensor([[1, 1, 0], [2, 0, 2], [5, 4, 3], [0, 0, 0]], dtype=torch.int32)

    original = cache.clone(), space.clone()
    for swap in (swap_pages_reference, swap_pages_triton):
        swap(cache.copy_(original[0]), space.copy_(original[1]), swaps)
        assert torch.equal(cache, expected_cache) and torch.equal(space.to(cache.device), expected_space)
