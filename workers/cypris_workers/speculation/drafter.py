"""What the loader asks of a drafter, and what all drafters do in a step."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from cypris_proto.config import EngineConfig
from cypris_proto.description import DrafterDescription, Sizes, TextInterface
from cypris_proto.worker_messages import Step
from cypris_workers.runner.interfaces import Drafting
from cypris_workers.runner.launching.graphs import Graphs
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


class Drafter(Drafting, ABC):
    """It touches no device before `allocate`."""

    description: DrafterDescription
    is_capturable = True
    _host: Host  # Once allocated.

    def needs(self, engine: EngineConfig) -> Addition:
        return Addition("drafter")

    def check_text(self, text: TextInterface) -> None:
        """Raises if its tokens are not the model's."""

    @abstractmethod
    def allocate(self, host: Host) -> list[KVStore]:
        """Returns its KV store, if it has one."""

    def fill(self) -> None:
        """Reads its weights, beside the compiling."""

    def finish(self) -> None:
        """After `fill`."""

    def take_in(self, step: Step) -> None:
        self._draft(step)
        self._host.outputs.masks.note_drafts(step)

    @abstractmethod
    def _draft(self, step: Step) -> None:
        """Its first pass, if it makes one, carries the changes to the rows' tables."""
