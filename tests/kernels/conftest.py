"""The same tests run on a card, and in Triton's interpreter when there is none."""

import pytest
import torch

from cypris_kernels import card

ON_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def default_device():
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        yield


@pytest.fixture(params=["this card", "RTX 3090"] if ON_GPU else ["RTX 3090"])
def any_card(request, monkeypatch):
    """On a GPU, runs the test again with the 3090's tiles and code paths."""
    if request.param == "RTX 3090":
        monkeypatch.setattr(card, "current", lambda: card.RTX_3090)


@pytest.fixture
def half():
    """The interpreter's bfloat16 products are wrong."""
    return torch.bfloat16 if ON_GPU else torch.float16
