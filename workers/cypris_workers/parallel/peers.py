"""A rank's place among the others, and the tensors that it exchanges with them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from cypris_kernels import invariance
from cypris_proto.config import ParallelConfig


class PeerError(Exception):
    """An exchange failed or timed out. The fault is probably another rank's."""


@dataclass(frozen=True)
class Links:
    """Each is None where this rank has no such peers."""

    nccl: bool  # Whether the first two use NCCL. gloo takes only host memory, and no graph can hold its calls.
    stage: dist.ProcessGroup | None = None  # The ranks of this stage.
    pipeline: dist.ProcessGroup | None = None  # The ranks with this one's index, one from each stage.
    feedback: dist.ProcessGroup | None = None  # Always gloo: the first stage's ranks, and then the sampling rank.


ALONE = Links(nccl=True)


class Peers:
    """Without links, exchanges do nothing and leave their results undefined."""

    def __init__(self, config: ParallelConfig, rank: int) -> None:
        self.config, self.rank = config, rank
        self.width, self.stages = config.tensor_parallel_size, config.pipeline_parallel_size
        self.stage, self.index = divmod(rank, self.width)
        self.is_first, self.is_last = self.stage == 0, self.stage == self.stages - 1
        self.links = ALONE

    @property
    def gathered_terms(self) -> int:
        """The copies of its tensor that `all_reduce` needs as scratch. Each also takes a launch.

        The libraries add a value's terms in an order that depends on its place in the tensor. Two have only one sum.
        """
        return self.width if self.width > 2 and invariance.required() else 0

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For work that ranks do at their own pace."""
        links, self.links = self.links, ALONE
        try:
            yield
        finally:
            self.links = links

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the stage, in place."""
        if group := self.links.stage:
            if self.gathered_terms:
                return self._add_in_rank_order(tensor)
            with self._exchange("an all-reduce", tensor) as staged:
                dist.all_reduce(staged, group=group)
        return tensor

    def all_gather(self, blocks: Tensor) -> None:
        """`blocks` is [width, ...], and this rank has filled its own."""
        if group := self.links.stage:
            with self._exchange("an all-gather", blocks) as staged:
                dist.all_gather_into_tensor(staged.view(-1), staged[self.index].view(-1), group=group)

    def broadcast(self, tensor: Tensor) -> None:
        """From the stage's first rank."""
        if group := self.links.stage:
            with self._exchange("a broadcast", tensor) as staged:
                dist.broadcast(staged, group=group, group_src=0)

    def send_on(self, tensor: Tensor) -> None:
        if group := self.links.pipeline:
            with self._exchange("a send to the next stage", tensor) as staged:
                dist.send(staged, group=group, group_dst=self.stage + 1)

    def receive(self, tensor: Tensor) -> None:
        if group := self.links.pipeline:
            with self._exchange("a receive from the stage before", tensor) as staged:
                dist.recv(staged, group=group, group_src=self.stage - 1)

    def feed_back(self, tokens: Tensor) -> Callable[[], None]:
        """Begin to copy host memory from the sampling rank to the first stage. The result waits for that."""
        work = None
        if group := self.links.feedback:
            with blaming_peers("the return of sampled tokens"):
                work = dist.broadcast(tokens, group=group, group_src=self.width, async_op=True)

        def wait() -> None:
            if work:
                with blaming_peers("the return of sampled tokens"):
                    work.wait()

        return wait

    def _add_in_rank_order(self, tensor: Tensor) -> Tensor:
        terms = tensor.new_empty(self.width, *tensor.shape)
        terms[self.index] = tensor
        self.all_gather(terms)
        torch.add(terms[0], terms[1], out=tensor)
        for term in terms[2:]:
            tensor += term
        return tensor

    @contextlib.contextmanager
    def _exchange(self, name: str, tensor: Tensor) -> Iterator[Tensor]:
        staged = tensor if self.links.nccl else tensor.cpu()  # Outside the blame: this may raise our own card's error.
        with blaming_peers(name):
            yield staged
        if staged is not tensor:
            tensor.copy_(staged)


@contextlib.contextmanager
def blaming_peers(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerError(f"{name} failed: {error}") from error
