"""Finds flags and values with which a context length fits. Each is tried with the arithmetic before it is offered."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from cypris_engine.planning.budget import SHORTEST_LENGTH, Budget
from cypris_proto.byte_sizes import GIB, MIB
from cypris_proto.config import ParallelConfig
from cypris_proto.description import MemoryNeeds, RankDescription

Changes = dict[str, Any]  # Fields of EngineConfig.

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
STEP_TOKENS_STRIDE = 128
MOST_CARDS = 64


def find_remedies(budget: Budget, length: int) -> list[list[str]]:
    """The words of each remedy. Flags are combined only if no single one keeps the length."""
    knobs = _knobs(budget, length)
    found = [changes for field, values in knobs.items() if (changes := _mildest(budget, length, {}, field, values))]
    if all("max_model_len" in changes for changes in found):
        found += [changes for changes in [_combination(budget, length, knobs)] if changes and changes not in found]
    remedies = [
        [word for field, value in changes.items() for word in (f"--{field.replace('_', '-')}", str(value))]
        for changes in found
    ]
    if budget.model.abilities.images and _without_tower(budget).fits(length):
        remedies.append(["--language-model-only"])
    return remedies


def estimate_width(budget: Budget, parallel: ParallelConfig, length: int) -> int | None:
    """A tensor-parallel size that should fit with a card for each rank, if the weights split evenly."""
    if budget.kind != "cuda":
        return None
    width, shared, model = parallel.tensor_parallel_size, len(budget.devices) < parallel.ranks, budget.model
    widest = min(model.heads, MOST_CARDS // parallel.pipeline_parallel_size)
    for wider in range(width if shared else width + 1, widest + 1):
        heads_part = math.ceil(model.kv_heads / wider) / math.ceil(model.kv_heads / width)  # Ranks hold whole ones.
        ranks = [_thinned(rank, number, width / wider, heads_part) for number, rank in enumerate(model.ranks)]
        if Budget(budget.engine, replace(budget.model, ranks=ranks)).fits(length):
            return wider
    return None


def _knobs(budget: Budget, length: int) -> dict[str, Sequence[Any]]:
    """Each field's other values, from the mildest change on. The fields that cost the user most come first."""
    engine, on_card = budget.engine, budget.kind == "cuda"
    shares = [percent / 100 for percent in range(1, 101)] if on_card and not engine.kv_cache_memory else []
    fewer_tokens = (budget.step_tokens - 1) // STEP_TOKENS_STRIDE * STEP_TOKENS_STRIDE
    least_tokens = length if budget.is_encoder else 1
    return {
        "max_model_len": range(length - 1, SHORTEST_LENGTH - 1, -1) if engine.max_model_len else [],
        "cpu_offload_gb": _offloads(budget) if on_card else [],
        "max_num_seqs": range(budget.rows - 1, 0, -1),
        "max_num_batched_tokens": range(fewer_tokens, least_tokens - 1, -STEP_TOKENS_STRIDE),
        "kv_cache_dtype": ["fp8"] if engine.kv_cache_dtype == "auto" else [],
        "gpu_memory_utilization": [share for share in shares if share > engine.gpu_memory_utilization],
        **_cache_size(budget, length),
    }


def _cache_size(budget: Budget, length: int) -> dict[str, Sequence[Any]]:
    """The most that there is room for if more was asked for, else the least that holds the context."""
    pages = max(budget.needed_pages(length), min(budget.pages(length), budget.affordable_pages(length)))
    if budget.engine.num_gpu_blocks_override:
        return {"num_gpu_blocks_override": [pages]}
    size = pages * budget.widest_page
    is_cut = pages > budget.needed_pages(length)
    return {"kv_cache_memory": [f"{max(1, size // MIB) if is_cut else -(-size // MIB)}MiB"]}


def _offloads(budget: Budget) -> list[float]:
    """Tenths of a GiB that the hosts have room for: more than now, or less if that is the trouble."""
    most = max(rank.memory.offloadable for rank in budget.model.ranks)
    amounts = [tenths / 10 for tenths in range(1, -(-10 * most // GIB) + 1)]
    room = bisect_left(amounts, True, key=lambda gib: bool(_changed(budget, {"cpu_offload_gb": gib}).overfull_hosts()))
    if budget.overfull_hosts():
        return amounts[:room][-1:]
    return [gib for gib in amounts[:room] if gib > budget.engine.cpu_offload_gb]


def _mildest(budget: Budget, length: int, others: Changes, field: str, values: Sequence[Any]) -> Changes | None:
    first = bisect_left(values, True, key=lambda value: _fits(budget, length, others | {field: value}))
    return others | {field: values[first]} if first < len(values) else None


def _combination(budget: Budget, length: int, knobs: dict[str, Sequence[Any]]) -> Changes | None:
    """Turn every knob to its end, then each back as far as it goes."""
    changes = {field: values[-1] for field, values in knobs.items() if values}
    if not (budget.engine.kv_cache_memory or budget.kind == "cpu"):
        changes.pop("kv_cache_memory", None)  # It could do no more than the whole card's share does.
    if not _fits(budget, length, changes):
        return None
    for field in list(changes):
        others = {name: value for name, value in changes.items() if name != field}
        if _fits(budget, length, others):
            changes = others
        else:
            changes = _mildest(budget, length, others, field, knobs[field]) or changes
    return changes


def _fits(budget: Budget, length: int, changes: Changes) -> bool:
    return _changed(budget, changes).fits(changes.get("max_model_len", length))


def _changed(budget: Budget, changes: Changes) -> Budget:
    """With the needs that the workers would describe under the changed flags."""
    ranks = []
    for rank in budget.model.ranks:
        needs = rank.memory
        if "kv_cache_dtype" in changes:
            needs = replace(needs, per_cached_token=-(-needs.per_cached_token // FLOAT_BYTES[budget.model.dtype]))
        if "cpu_offload_gb" in changes:
            needs = _offloading(needs, int(changes["cpu_offload_gb"] * GIB))
        ranks.append(replace(rank, memory=needs))
    return Budget(replace(budget.engine, **changes), replace(budget.model, ranks=ranks))


def _without_tower(budget: Budget) -> Budget:
    ranks = []
    for rank in budget.model.ranks:
        buffers = {name: buffer for name, buffer in rank.memory.buffers.items() if name != "vision tower"}
        ranks.append(replace(rank, memory=replace(rank.memory, buffers=buffers)))
    return Budget(budget.engine, replace(budget.model, ranks=ranks))


def _offloading(needs: MemoryNeeds, amount: int) -> MemoryNeeds:
    """The most that either side can get. Whole matrices round the amount up, by less than the staging of one."""
    amount = min(amount, needs.offloadable)
    offloaded = min(amount + needs.staging, needs.offloadable)
    return replace(needs, weights=needs.weights + needs.offloaded - amount + needs.staging, offloaded=offloaded)


def _thinned(rank: RankDescription, number: int, part: float, heads_part: float) -> RankDescription:
    needs = rank.memory
    per_cached_token = max(1, int(needs.per_cached_token * heads_part))
    weights, state = int(needs.weights * part), int(needs.state * part)
    needs = replace(needs, weights=weights, per_cached_token=per_cached_token, state=state)
    return replace(rank, device=replace(rank.device, identity=str(number)), memory=needs)
