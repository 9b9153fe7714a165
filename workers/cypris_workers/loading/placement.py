"""Gives a model's weights their memory: one block on the device, and one in the host for those that are offloaded."""

import math

import torch
from torch import Tensor, nn

from cypris_kernels.packed.layout import Packed
from cypris_workers.layers.parameters import Matrix, MatrixBank, matrix_layers
from cypris_workers.loading.offload import STAGING_SLOTS, Prefetcher, spread_over
from cypris_workers.pinning import host_block

ALIGNMENT = 256  # Bytes, as cuBLAS likes them.
META = torch.device("meta")


class Arena:
    """Carves tensors from a block. torch's allocator would round each one up, by an amount that no plan can know."""

    def __init__(self, block: Tensor | None = None) -> None:
        """With no block it only counts."""
        self._block, self.used = block, 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += -(-size // ALIGNMENT) * ALIGNMENT
        if self._block is None:
            return torch.empty(shape, dtype=dtype, device=META)
        return self._block[start : start + size].view(dtype).view(shape)


class Placement:
    """Until `place` is called, the model is on the meta device with its final layouts."""

    def __init__(self, model: nn.Module, trunk: list[nn.Module], dtype: torch.dtype, offloaded_bytes: float) -> None:
        """Only matrices of the `trunk` may be offloaded."""
        self._model, self._dtype = model, dtype
        self._sizes = {matrix: self._measure(matrix) for matrix in matrix_layers(model).values()}
        movable = {matrix: self._sizes[matrix] for block in trunk for matrix in matrix_layers(block).values()}
        self._moved = spread_over(movable, offloaded_bytes)
        self._slot_bytes = max((movable[matrix] for matrix in self._moved), default=0)
        self._prefetcher: Prefetcher | None = None
        self._place_resident(counter := Arena(), META)
        self._resident_bytes = counter.used

        # For the memory plan.
        self.device_bytes = self._resident_bytes + self._bytes_outside_arenas() + STAGING_SLOTS * self._slot_bytes
        self.host_bytes = sum(movable[matrix] for matrix in self._moved)
        self.movable_bytes = sum(movable.values())
        self.most_staging_bytes = STAGING_SLOTS * max(movable.values(), default=0)
        dense = [matrix for matrix in movable if not isinstance(matrix, MatrixBank)]
        self.trunk_weights = [weight for matrix in dense for weight in matrix.stack]  # On the meta device.

    def place(self, device: torch.device) -> None:
        self._place_resident(Arena(torch.empty(self._resident_bytes, dtype=torch.uint8, device=device)), device)
        if not self._moved:
            return
        slots = torch.empty(STAGING_SLOTS, self._slot_bytes, dtype=torch.uint8, device=device)
        homes = host_block(self.host_bytes, device).split([self._sizes[matrix] for matrix in self._moved])
        self._prefetcher = Prefetcher(homes, slots)
        for turn, (matrix, home) in enumerate(zip(self._moved, homes, strict=True)):
            matrix.home = matrix.new_stack(Arena(home).allocate, self._dtype, home.device)
            matrix.stack = matrix.new_stack(Arena(self._prefetcher.slot_of(turn)).allocate, self._dtype, device)

    def finish(self) -> None:
        """Once the weights are filled. Until now nothing is fetched, which spares the bus while kernels compile."""
        for matrix in self._sizes:
            matrix.forms = []  # They hold the checkpoint's files.
        if self._prefetcher:
            for turn, matrix in enumerate(self._moved):
                matrix.residence = self._prefetcher.residence(turn)

    def _measure(self, matrix: Matrix) -> int:
        matrix.stack = matrix.new_stack((counter := Arena()).allocate, self._dtype, META)
        return counter.used

    def _bytes_outside_arenas(self) -> int:
        """Packed matrices' orders and tables, which do not grow with the rows."""
        weights = [weight for matrix in self._sizes for weight in matrix.stack]
        return sum(weight[:0].nbytes for weight in weights if isinstance(weight, Packed))

    def _place_resident(self, arena: Arena, device: torch.device) -> None:
        moved = set(self._moved)
        for layer in self._model.modules():
            if isinstance(layer, Matrix) and layer not in moved:
                layer.stack = layer.new_stack(arena.allocate, self._dtype, device)
            for name, parameter in layer.named_parameters(recurse=False):
                dtype = torch.float32 if parameter.dtype == torch.float32 else self._dtype
                setattr(layer, name, nn.Parameter(arena.allocate(parameter.shape, dtype), requires_grad=False))
