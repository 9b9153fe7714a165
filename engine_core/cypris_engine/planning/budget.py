"""The arithmetic: what ranks take at a context length, and how many KV pages that leaves."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from cypris_engine.cache.policies import Policies
from cypris_engine.scheduling.lookahead import MOST_STEPS
from cypris_proto.byte_sizes import GIB, parse_size
from cypris_proto.config import EngineConfig
from cypris_proto.description import Device, ModelDescription, RankDescription

DEFAULT_PAGE_SIZE = {"cuda": 64, "cpu": 16}
SHORTEST_LENGTH = 2
MOST_SLOTS = 2**25  # Tokens in the page pool. Only a toy model gets there; the kernels index them with 32 bits.
SWAP_SHARE = 0.8  # Of what a host has left. Swap space is pinned, and the machine needs some memory that is not.


@dataclass(frozen=True)
class Pool:
    """A card's or a host's memory, and the ranks that draw on it."""

    device: Device
    ranks: dict[int, RankDescription]


class Budget:
    """All ranks get the same number of pages, so the tightest pool decides."""

    def __init__(self, engine: EngineConfig, model: ModelDescription) -> None:
        self.engine, self.model = engine, model
        self.kind = model.ranks[0].device.kind
        self.rows, self.step_tokens = engine.rows, engine.step_tokens(self.kind, model.least_step_tokens)
        self.page_size = engine.block_size or DEFAULT_PAGE_SIZE[self.kind]
        self.devices = _pools(model.ranks, lambda rank: rank.device)
        self.hosts = _pools(model.ranks, lambda rank: rank.host)
        self.widest_page = max(map(self.page_bytes, model.ranks))
        self.is_encoder = any(group.transient for group in model.layer_groups)
        self.policies = Policies(
            model.layer_groups, self.page_size, self.step_tokens, model.state_pages(self.page_size)
        )

    def fits(self, length: int) -> bool:
        enough_pages = self.needed_pages(length) <= self.pages(length) <= self.affordable_pages(length)
        return enough_pages and not self.overfull_hosts() and not (self.is_encoder and length > self.step_tokens)

    def longest(self, wanted: int) -> int | None:
        longest = bisect_right(range(1, wanted + 1), False, key=lambda length: not self.fits(length))
        return longest if longest >= SHORTEST_LENGTH else None

    def pages(self, length: int) -> int:
        if self.engine.num_gpu_blocks_override:
            return self.engine.num_gpu_blocks_override
        if self.engine.kv_cache_memory:
            pages = parse_size(self.engine.kv_cache_memory, "--kv-cache-memory") // self.widest_page
        elif self.kind == "cpu":
            space = int(self.engine.cpu_kvcache_space * GIB)
            pages = min(self.affordable_pages(length), *(space // self._pool_page(pool) for pool in self.devices))
        else:
            pages = self.affordable_pages(length)
        return min(pages, self.usable_pages(length), MOST_SLOTS // self.page_size)

    def usable_pages(self, length: int) -> int:
        """An encoder's prompts hold pages only while their steps are under way, and each may leave one part empty."""
        if self.engine.single_user_mode:
            return self.needed_pages(length)
        if not self.is_encoder:
            return MOST_SLOTS
        steps = MOST_STEPS + len(self.model.ranks) - 1  # Each further stage of a pipeline has one more.
        return min(self.rows * self.needed_pages(length), steps * self.needed_pages(self.step_tokens) + self.rows)

    def needed_pages(self, length: int) -> int:
        """With these, a request that has the pool to itself reaches that length."""
        return self.policies.most_pages(length)

    def affordable_pages(self, length: int) -> int:
        rooms = ((self.allowance(pool) - self.taken(pool, length, 0)) // self._pool_page(pool) for pool in self.devices)
        return max(0, min(rooms))

    def tokens(self, pages: int, length: int) -> int:
        """What the pages hold as contexts of that length, and one shorter one. Lengths round up to whole pages."""
        ends = range(self.page_size, length + self.page_size, self.page_size)
        contexts, left = divmod(pages, self.needed_pages(length))
        return contexts * ends[-1] + bisect_right(ends, left, key=self.needed_pages) * self.page_size

    def tokens_in_all_groups(self, pages: int) -> int:
        """What the pages hold if no window has passed any of them."""
        return pages // len(self.policies.attention) * self.page_size

    def allowance(self, pool: Pool) -> int:
        """For all that the ranks take, their contexts included."""
        return min(self.share(pool), self.reachable(pool))

    def share(self, pool: Pool) -> int:
        is_limited = self.kind == "cuda" and not self.engine.kv_cache_memory
        return int(pool.device.total_bytes * (self.engine.gpu_memory_utilization if is_limited else 1))

    def reachable(self, pool: Pool) -> int:
        """What is free, and what the ranks already hold."""
        return pool.device.free_bytes + sum(rank.memory.context for rank in pool.ranks.values())

    def taken(self, pool: Pool, length: int, pages: int) -> int:
        return sum(self.total(rank, length, pages) for rank in pool.ranks.values())

    def total(self, rank: RankDescription, length: int, pages: int) -> int:
        needs = rank.memory
        return needs.weights + needs.context + sum(self.buffers(rank, length).values()) + self.cache(rank, pages)

    def buffers(self, rank: RankDescription, length: int) -> dict[str, int]:
        sizes = self.step_tokens, self.rows, length, self.engine.speculation.drafts
        return {name: buffer.size(*sizes) for name, buffer in rank.memory.buffers.items()}

    def cache(self, rank: RankDescription, pages: int) -> int:
        """With page 0, which holds no tokens."""
        return (pages + 1) * self.page_bytes(rank)

    def page_bytes(self, rank: RankDescription) -> int:
        return self.page_size * rank.memory.per_cached_token

    def offloaded(self, host: Pool) -> int:
        return sum(rank.memory.offloaded for rank in host.ranks.values())

    def overfull_hosts(self) -> list[Pool]:
        return [host for host in self.hosts if self.offloaded(host) > host.device.free_bytes]

    def wanted_host_pages(self) -> int:
        return int(self.engine.swap_space * GIB) // self.widest_page if self.policies.reuses_prefixes else 0

    def host_pages(self, length: int, pages: int) -> int:
        counts = [self.wanted_host_pages()]
        for host in self.hosts:
            taken = self.offloaded(host) + (self.taken(host, length, pages) if self.kind == "cpu" else 0)
            counts.append(int(SWAP_SHARE * (host.device.free_bytes - taken)) // self._pool_page(host))
        return max(0, min(counts))

    def _pool_page(self, pool: Pool) -> int:
        return sum(map(self.page_bytes, pool.ranks.values()))


def _pools(ranks: list[RankDescription], memory_of: Callable[[RankDescription], Device]) -> list[Pool]:
    """Ranks that share memory looked at different moments: the least that one saw is what is free."""
    sharers: defaultdict[str, dict[int, RankDescription]] = defaultdict(dict)
    for number, rank in enumerate(ranks):
        sharers[memory_of(rank).identity][number] = rank
    return [
        Pool(min(map(memory_of, members.values()), key=lambda device: device.free_bytes), members)
        for members in sharers.values()
    ]
