"""What a step asks of each feature. A class here is a rank without that feature, whose own module subclasses it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import Tensor

from cypris_proto.worker_messages import NewRow, Step, StepResult
from cypris_workers.layers.batch import Batch
from cypris_workers.models.model import Model
from cypris_workers.runner.inputs.layout import Layout
from cypris_workers.runner.launching.graphs import Job


class Adapters:
    """LoRAs and soft prompts: `adapters/bank.py`."""

    modes: tuple[bool, ...] = (False,)  # What `take_in` may return. Each has graphs of its own.

    def take_in(self, step: Step) -> bool:
        """Returns whether the step has to run with adapters."""
        return False

    def applied(self, rows: Tensor, positions: Tensor) -> AbstractContextManager[None]:
        """Within it, the model applies the adapters of its tokens' `rows`. A graph can hold this."""
        return nullcontext()

    def logits(self, model: Model, stream: Tensor, rows: Tensor | None) -> Tensor:
        """As `Model.logits`, with room for added tokens. Without `rows`, all lines are the base model's."""
        return model.logits(stream)


class Drafting:
    """Speculation: `speculation/drafter.py`."""

    def take_in(self, step: Step) -> None:
        """Queues the writing of the step's drafts behind the rows' known tokens. It moves no row's length."""

    def tapping(self, batch: Batch) -> AbstractContextManager[Batch]:
        """Around the model's pass, to keep what the drafter reads of its layers. A graph can hold this."""
        return nullcontext(batch)

    def every_shape(self) -> list[Job]:
        return []


class Annotations:
    """Images, and all else that a prompt says of its tokens besides their ids: `inputs/annotations.py`."""

    def take_in(self, step: Step, layout: Layout) -> None:
        """Queues the encoding of new images, and the upload of the annotations of the step's tokens."""

    def applied_to(self, batch: Batch) -> Batch:
        """A graph can hold this."""
        return batch


class Pending(Protocol):
    def add_to(self, result: StepResult) -> None:
        """Once the device has finished the step, and in the order of the steps."""


class Ending:
    """Makes results of the last stage's hidden states: `sampling/sampling_pass.py` and `pooling/pooler.py`."""

    def add(self, new_rows: list[NewRow]) -> None:
        """Each replaces whatever its row held."""

    def finish(self, step: Step, adapted: bool) -> Pending | None:
        """After the forward pass. Returns nothing on a rank whose results do not count."""
        return None

    def every_shape(self) -> list[Job]:
        return []

    def compile_outside_graphs(self) -> None:
        """Runs what it has no graph for, at every size that has kernels of its own."""
