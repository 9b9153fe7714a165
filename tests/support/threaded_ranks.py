"""Several ranks in one process, which take turns. Real processes cost seconds each; these cost milliseconds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch

from cypris_workers.parallel.peers import ALONE, Links, Peers


class ThreadedPeers(Peers):
    """A rank holds the baton except while it waits, since the CPU's kernels serve one thread at a time."""

    def __init__(self, config, rank, mail, baton):
        super().__init__(config, rank)
        self.links, self._mail, self._baton = Links(nccl=False), mail, baton
        self._stage = range(rank - self.index, rank - self.index + self.width)

    def all_reduce(self, tensor):
        if self.gathered_terms:
            return self._add_in_rank_order(tensor)
        return tensor.copy_(torch.stack(self._from_all(tensor)).sum(0))

    def all_gather(self, blocks):
        blocks.copy_(torch.stack(self._from_all(blocks[self.index])))

    def broadcast(self, tensor):
        tensor.copy_(self._from_all(tensor)[0])

    def send_on(self, tensor):
        self._mail[self.rank, self.rank + self.width].put(tensor.clone())

    def receive(self, tensor):
        tensor.copy_(self._take(self.rank - self.width))

    def feed_back(self, tokens):
        if self.stages > 1 and self.is_last:
            for rank in range(self.width):
                self._mail[self.rank, rank].put(tokens.clone())
        if self.is_last:
            return lambda: None
        self.expected = [*getattr(self, "expected", []), tokens]

        def wait():
            while any(each is tokens for each in self.expected):
                self.expected.pop(0).copy_(self._take(self.config.sampling_rank))

        return wait

    def _from_all(self, tensor):
        if self.links is ALONE:
            return [tensor] * self.width
        for rank in self._stage:
            self._mail[self.rank, rank].put(tensor.clone())
        return [self._take(rank) for rank in self._stage]

    def _take(self, sender):
        self._baton.release()
        try:
            return self._mail[sender, self.rank].get(timeout=60)
        finally:
            self._baton.acquire()


class ThreadedRanks:
    def __init__(self, config):
        self._baton = threading.Lock()
        mail = {(one, other): SimpleQueue() for one in range(config.ranks) for other in range(config.ranks)}
        self.peers = [ThreadedPeers(config, rank, mail, self._baton) for rank in range(config.ranks)]
        self._threads = [ThreadPoolExecutor(1) for _ in self.peers]

    def start(self, jobs):
        """A job for each rank. Returns their futures."""
        return [thread.submit(self._with_baton, job) for thread, job in zip(self._threads, jobs, strict=True)]

    def _with_baton(self, job):
        with self._baton:
            return job()
