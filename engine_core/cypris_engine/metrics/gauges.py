"""The metrics that are read off a loaded model when they are asked for."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cypris_engine.drafting.drafting import Drafting
from cypris_engine.request import Request
from cypris_engine.scheduling.scheduler import Scheduler
from cypris_proto.description import Sizes


class Levels(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache: float = 0.0  # The share that is in use,
    swap: float = 0.0  # and the share that holds pages.


@dataclass(frozen=True)
class Gauges:
    model_name: str
    sizes: Sizes
    scheduler: Scheduler
    requests: Collection[Request]  # A live view of the open ones. Some wait outside the scheduler.
    lora_slots: int = 0
    drafting: Drafting | None = None

    def load(self) -> tuple[int, int]:
        """The requests that run, and those that wait."""
        running = len(self.scheduler.running)
        return running, len(self.requests) - running

    def levels(self) -> Levels:
        pool, swap_space = self.scheduler.cache.pool, self.scheduler.cache.swap_space
        cache, swap = 1 - pool.available / pool.total, len(swap_space.slot_of) / max(1, swap_space.total)
        return Levels(*self.load(), cache, swap)

    def counts(self) -> Counter[str]:
        """Since the model was loaded."""
        counts = Counter(preemptions=self.scheduler.preemptions, images=self.scheduler.image_features.encoded)
        if self.drafting:
            tally = self.drafting.tally
            counts.update(
                verifications=tally.verifications, drafted=tally.drafted, accepted=tally.accepted, emitted=tally.emitted
            )
        return counts

    def infos(self) -> Iterator[tuple[str, str, dict[str, object], float]]:
        """Gauges that speak through their labels: name, meaning, labels and value."""
        sizes = self.sizes
        yield (
            "cache_config_info",
            "The KV cache's shape.",
            {"block_size": sizes.page_size, "num_gpu_blocks": sizes.pages, "num_cpu_blocks": sizes.host_pages},
            1,
        )
        if slots := self.lora_slots:
            running, waiting = self._loras(running=True), self._loras(running=False)
            yield (
                "lora_requests_info",
                "The LoRA adapters that have requests. The value is the time.",
                {"max_lora": slots, "running_lora_adapters": running, "waiting_lora_adapters": waiting},
                time.time(),
            )

    def _loras(self, *, running: bool) -> str:
        sources = (each.adapter.source for each in self.requests if each.adapter and (each.row is not None) == running)
        return ",".join(sorted({source.name.replace(",", "%2C") for source in sources if source.kind == "lora"}))
