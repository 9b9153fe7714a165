import torch

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_lines_close(actual, expected):
    """Each line's relative error, so that one wrong token cannot hide among many. NaN never passes."""
    assert actual.shape == expected.shape
    actual64, expected64 = actual.double().flatten(1), expected.double().flatten(1)
    error = (actual64 - expected64).norm(dim=1) / expected64.norm(dim=1)
    assert (error < TOLERANCE[actual.dtype]).all(), f"line {error.nan_to_num(1e9).argmax()} is off by {error.max()}"
