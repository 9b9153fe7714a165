"""How a model's layers learn which adapters the running pass has."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from cypris_kernels.lora.slots import Selection


@dataclass
class Switch:
    """The layers of a model share one. It is empty except during a pass with adapters."""

    loras: Selection | None = None
    soften: Callable[[Tensor], Tensor] | None = None  # Puts soft prompts into the embeddings, [tokens, width].
    extra_tokens: int = 0  # What adapters may add to the vocabulary.


OFF = Switch()  # Of a model that takes no adapters.
