"""What the runner asks of a model."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from cypris_workers.layers.batch import Batch
from cypris_workers.layers.switch import OFF


class Model(nn.Module, ABC):
    """A run of a model's layers, with the embedding if it opens the model and the head if it closes it."""

    embedding_name, head_name = "model.embed_tokens.weight", "lm_head.weight"
    is_capturable = True  # Whether a CUDA graph can replay `forward` and `logits`.
    has_own_tables = True  # Whether its embedding and head are an `Embedding`.
    switch = OFF

    def prepare(self, length: int, device: torch.device, dtype: torch.dtype) -> None:
        """Before the first step, once the served length is known."""

    @abstractmethod
    def trunk(self) -> list[nn.Module]:
        """The blocks that run once in each `forward` and nowhere else, in their order."""

    @abstractmethod
    def forward(self, batch: Batch, hidden: Tensor) -> None:
        """Carry the residual stream in `hidden`, [tokens, hidden], at least through the last attention."""

    @abstractmethod
    def logits(self, stream: Tensor) -> Tensor:
        """Takes a copy of some of `forward`'s lines, and overwrites it."""

    def states(self, stream: Tensor) -> Tensor:
        """Likewise, but gives what the head would read. Only a model that pools needs it."""
        raise NotImplementedError
