"""Turns a model's description and the operator's options into the sizes that workers allocate."""

import logging
from bisect import bisect_right

from cypris_proto.config import EngineConfig
from cypris_proto.description import ModelDescription, Sizes
from cypris_proto.errors import StartupError

GIB = 2**30
DEFAULT_PAGE_SIZE = {"cuda": 64, "cpu": 16}
DEFAULT_STEP_TOKENS = {"cuda": 2048, "cpu": 512}

log = logging.getLogger(__name__)


def plan_sizes(config: EngineConfig, model: ModelDescription) -> Sizes:
    """Runs before any weight is read, so that a length that cannot fit fails at once."""
    planner = _Planner(config, model)
    wanted = config.max_model_len or model.default_length
    if wanted > model.longest_length:
        raise StartupError(
            f"--max-model-len {wanted} is beyond the {model.longest_length} positions that this model reaches: "
            "lower it, or extend the model with --rope-scaling"
        )
    longest = bisect_right(range(1, wanted + 1), False, key=lambda length: not planner.fits(length))
    if longest < 2:
        raise StartupError(f"the model does not fit. {planner.breakdown(2)} {planner.remedy()}.")
    if longest < wanted and config.max_model_len:
        raise StartupError(
            f"--max-model-len {wanted} does not fit. {planner.breakdown(wanted)} "
            f"{planner.remedy()}, or use --max-model-len {longest}."
        )
    if longest < wanted:
        log.warning("The context is %d tokens: the model's %d do not fit. %s.", longest, wanted, planner.remedy())
    elif not config.max_model_len and wanted < model.longest_length:
        log.info("The context is %d tokens. Its RoPE scaling allows --max-model-len %d.", wanted, model.longest_length)
    log.info("%s", planner.breakdown(longest))
    return Sizes(longest, planner.rows, planner.step_tokens, planner.page_size, planner.pages(longest))


class _Planner:
    def __init__(self, config: EngineConfig, model: ModelDescription) -> None:
        self._config, self._needs, self._device = config, model.memory, model.device
        self._groups = len(model.layer_groups)
        self.rows = 1 if config.single_user_mode else config.max_num_seqs
        self.step_tokens = config.max_num_batched_tokens or DEFAULT_STEP_TOKENS[model.device.kind]
        self.page_size = config.block_size or DEFAULT_PAGE_SIZE[model.device.kind]
        self._page_bytes = self.page_size * model.memory.per_cached_token

    def fits(self, length: int) -> bool:
        return self._pages_for(length) <= self.pages(length) <= self._affordable_pages(length)

    def pages(self, length: int) -> int:
        if self._config.num_gpu_blocks_override:
            return self._config.num_gpu_blocks_override
        if self._config.single_user_mode:
            return min(self._affordable_pages(length), self._pages_for(length))
        return self._affordable_pages(length)

    def breakdown(self, length: int) -> str:
        pages = self.pages(length)
        return (
            f"Memory: weights {self._needs.weights / GIB:.2f} GiB, buffers {self._buffers(length) / GIB:.2f} GiB, "
            f"KV cache {pages * self._page_bytes / GIB:.2f} GiB ({pages // self._groups * self.page_size:,} tokens), "
            f"of {self._allowance() / GIB:.2f} GiB available."
        )

    def remedy(self) -> str:
        if self._config.num_gpu_blocks_override:
            return "Change --num-gpu-blocks-override"
        if self._device.kind == "cpu":
            return "Raise --cpu-kvcache-space or free some memory"
        if self._allowance() == self._device.free_bytes:
            return "Free some of the card's memory or lower --max-num-seqs"
        return "Raise --gpu-memory-utilization or lower --max-num-seqs"

    def _allowance(self) -> int:
        share = self._config.gpu_memory_utilization if self._device.kind == "cuda" else 1.0
        return min(int(self._device.total_bytes * share), self._device.free_bytes)

    def _buffers(self, length: int) -> int:
        needs = self._needs
        per_row = needs.per_row + needs.per_row_position * length
        return needs.fixed + needs.per_step_token * self.step_tokens + needs.per_position * length + per_row * self.rows

    def _affordable_pages(self, length: int) -> int:
        room = self._allowance() - self._needs.weights - self._buffers(length)
        if self._device.kind == "cpu" and not self._config.num_gpu_blocks_override:
            room = min(room, int(self._config.cpu_kvcache_space * GIB))
        return max(0, room // self._page_bytes)

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size) * self._groups
