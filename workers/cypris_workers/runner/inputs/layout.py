"""Which tokens one pass through a model computes. Positions are relative, since only the device knows true lengths."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cypris_kernels.attention.work import Ints


class Layout(NamedTuple):
    """Arrays have an entry for each row of the pass."""

    rows: Ints
    counts: Ints
    lengths: Ints  # The least that each has in this model's cache afterwards.
    samples: NDArray[np.bool_]  # Whether its last token's logits are needed.
    advances: Ints | int = 0  # What the pass adds to each one's length on the device.
    firsts: Ints | None = None  # The offset of its first token from that length, if not 0.
    ahead: int = 0  # Drafts before the tokens that are picked.
    # A few tokens at the end of a long context are faster as single ones, whose attention is split over the card.
    as_singles: bool = False
    verifies: bool = False  # All tokens' logits are needed, and each is one more draft ahead than the last.
