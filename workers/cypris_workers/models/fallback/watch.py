"""Follows the torch operations of a step, for the memory plan and for CUDA graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watch(TorchDispatchMode):
    """Run a step on the CPU for its memory, and on the meta device, where reading a value fails, for its copies."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches = self.most_bytes = 0
        self.copies_from_host = False
        self._alive: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        out = func(*args, **kwargs or {})
        inputs, outputs = _tensors((args, kwargs)), _tensors(out)
        moves = any(each.is_cpu for each in inputs) and any(each.is_meta for each in outputs)
        # The other is how Python's numbers become a tensor.
        self.copies_from_host |= moves or func is torch.ops.aten.lift_fresh.default
        if not func.is_view:
            self.launches += 1
            self._alive = {storage: size for storage, size in self._alive.items() if not storage.expired()}
            self._alive |= {StorageWeakRef(each.untyped_storage()): each.nbytes for each in outputs}
            self.most_bytes = max(self.most_bytes, sum(self._alive.values()))
        return out


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
