"""Takes a few minutes. Nothing else may use the card meanwhile."""

import sys

import torch

from cypris_kernels import tile_table
from cypris_kernels.tuning.attention import measure_attention
from cypris_kernels.tuning.experts import measure_experts
from cypris_kernels.tuning.linear import measure_linear
from cypris_kernels.tuning.packed import measure_packed

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("no CUDA card was found")
    with torch.device("cuda"):
        tile_table.write(measure_attention() | measure_linear() | measure_packed() | measure_experts())
    print(f"Wrote {tile_table.PATH}.")
