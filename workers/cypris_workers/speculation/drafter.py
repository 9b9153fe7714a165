"""What the loader and the runner ask of a drafter."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from cypris_kernels.paged import Tokens
from cypris_proto.config import EngineConfig
from cypris_proto.description import DrafterDescription, Sizes, TextInterface
from cypris_proto.worker_messages import Step
from cypris_workers.runner.launching.graphs import Graphs, Job
from cypris_workers.runner.memory import Addition
from cypris_workers.runner.state.kv_store import KVStore
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import Block
from cypris_workers.sampling.outputs import Outputs


class Host(NamedTuple):
    """The parts of the runner that a drafter works with."""

    sizes: Sizes
    vocabulary: int  # With the tokens that adapters may add.
    rows: Rows
    block: Block
    outputs: Outputs
    graphs: Graphs


class Drafter(ABC):
    """It touches no device before `allocate`."""

    description: DrafterDescription
    is_capturable = True
    kv_store: KVStore | None = None  # Once allocated, if it has a cache.
    taps: tuple[int, ...] = ()  # Layers of the model whose inputs it needs.

    def needs(self, engine: EngineConfig) -> Addition:
        return Addition("drafter")

    def check_text(self, text: TextInterface) -> None:  # noqa: B027
        """Raises if its tokens are not the model's."""

    @abstractmethod
    def allocate(self, host: Host) -> None: ...

    def fill(self) -> None:  # noqa: B027
        """Reads its weights, beside the compiling."""

    def finish(self) -> None:  # noqa: B027
        """After `fill`."""

    @abstractmethod
    def every_shape(self) -> list[Job]: ...

    @abstractmethod
    def draft(self, step: Step) -> None:
        """Queue the writing of the step's drafts behind the rows' known tokens. It moves no row's length."""

    def keep(self, tapped: Tensor, tokens: Tokens) -> None:  # noqa: B027
        """After each pass of the model, in its graph. `tapped` is [tokens, taps * hidden]."""
