"""What comes before the token of a line: its row's tokens, and perhaps some drafts."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

# A row's `seen` entry for a token is IN_PROMPT if the prompt has it, plus IN_OUTPUT for each time it was sampled.
IN_PROMPT, IN_OUTPUT = 1, 2


@dataclass(frozen=True)
class History:
    """Kernels read `lengths` before they await their inputs, so a kernel of torch's must follow each change to it."""

    tokens: Tensor  # [rows, positions] int32
    lengths: Tensor  # [rows] int32. Drafts follow in `tokens`.
    seen: Tensor  # [rows, vocabulary] int32, without the drafts.
    ahead: Tensor | None = None  # [samples] int32: the drafts that a line takes as output.

    def positions(self, rows: Tensor) -> Tensor:
        """Those that the lines' tokens take."""
        return self.lengths[rows] if self.ahead is None else self.lengths[rows] + self.ahead


@triton.jit
def drafts_before(ahead: tl.tensor, sample: tl.tensor) -> tl.tensor:
    return 0 if ahead is None else tl.load(ahead + sample)
