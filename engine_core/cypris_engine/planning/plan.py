"""The plan, as `cypris plan --json` prints it and as a table. Its fields are public, and all sizes are bytes."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from cypris_proto.byte_sizes import GIB, MIB, show_size

SMALL = 64 * MIB  # Not worth a line of advice.


class RankPlan(Struct, frozen=True):
    share: str
    device: str
    weights: int
    buffers: dict[str, int]
    context: int
    kv_cache: int
    total: int
    available: int  # Ranks that share a device divide it by their totals.
    offloaded: int  # In host memory, as the swap space is.
    swap_space: int


class Plan(Struct, frozen=True, kw_only=True):
    """One that does not fit shows what its length would take."""

    fits: bool
    problem: str | None
    architecture: str
    parameters: int
    dtype: str
    pipeline_parallel_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    kv_pages: int
    kv_tokens: int
    swap_pages: int
    swap_tokens: int
    ranks: list[RankPlan]
    wanted_model_len: int  # What the remedies make room for, unless they set a length.
    remedies: list[list[str]]  # Each is enough by itself.
    estimated_tensor_parallel_size: int | None  # With a card for each rank.
    notes: list[str]
    warnings: list[str]


def table(plan: Plan) -> str:
    """Ranks that are alike share a column."""
    columns = _group(plan.ranks, repr)
    unit, scale = ("GiB", GIB) if max(rank.total for rank in plan.ranks) >= GIB else ("MiB", MIB)
    heading = f"{unit} per rank"
    rows = _rows(plan, list(columns.values()))
    left = max(map(len, [heading, *rows]))
    lines = [heading.ljust(left) + "".join(f"  {name:>9}" for name in columns)]
    for label, sizes in rows.items():
        cells = (f"  {size / scale:>{max(9, len(name))}.2f}" for name, size in zip(columns, sizes, strict=True))
        lines.append(label.ljust(left) + "".join(cells))
    if len(plan.ranks) > 1:
        lines += [f"{name}: {rank.share}" for name, rank in _group(plan.ranks, lambda rank: rank.share).items()]
    return "\n".join(f"  {line}" for line in lines)


def advice(plan: Plan) -> str:
    lines = [f"  {' '.join(words)}" for words in plan.remedies]
    if lines:
        goal = f"for {plan.wanted_model_len} tokens of context"
        lines.insert(0, "Any one of these lines fits:" if _shortens(plan) else f"Any one of these makes room {goal}:")
    if width := plan.estimated_tensor_parallel_size:
        cards = width * plan.pipeline_parallel_size
        lines.append(f"As an estimate, --tensor-parallel-size {width} should fit, on {cards} cards like this.")
    if plan.pipeline_parallel_size > 1 and max(rank.available - rank.total for rank in plan.ranks) > GIB:
        lines.append("Some stages have room to spare: --pipeline-layers can give them more of the layers.")
    if (lines or not plan.fits) and (slots := max(rank.buffers.get("adapters", 0) for rank in plan.ranks)) > SMALL:
        lines.append(
            f"The adapters' slots take {show_size(slots)}, which --max-loras, --max-lora-rank and "
            "--max-prompt-adapters decide."
        )
    if (lines or not plan.fits) and (drafter := max(rank.buffers.get("drafter", 0) for rank in plan.ranks)) > SMALL:
        lines.append(f"The drafter takes {show_size(drafter)} and a part of the KV cache. [ngram] takes neither.")
    if not lines and not plan.fits:
        return "No flag makes room: free some memory, or take a smaller or quantized model."
    return "\n".join(lines)


def name_ranks(numbers: Iterable[int]) -> str:
    first, *others = numbers
    if not others:
        return f"rank {first}"
    is_run = others[-1] - first == len(others)
    return f"ranks {first}-{others[-1]}" if is_run else f"ranks {','.join(map(str, [first, *others]))}"


def _group(ranks: list[RankPlan], key: Callable[[RankPlan], str]) -> dict[str, RankPlan]:
    """One of each kind, under the numbers of all."""
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for number, rank in enumerate(ranks):
        alike[key(rank)].append(number)
    return {name_ranks(numbers): ranks[numbers[0]] for numbers in alike.values()}


def _shortens(plan: Plan) -> bool:
    return any("--max-model-len" in words for words in plan.remedies)


def _rows(plan: Plan, ranks: list[RankPlan]) -> dict[str, list[int]]:
    names = [name for rank in reversed(ranks) for name in rank.buffers]  # The last stage has them all, in order.
    rows = {
        "weights": [rank.weights for rank in ranks],
        **{name: [rank.buffers.get(name, 0) for rank in ranks] for name in names},
        "CUDA context": [rank.context for rank in ranks],
        f"KV cache ({plan.kv_tokens:,} tokens)": [rank.kv_cache for rank in ranks],
        "total": [rank.total for rank in ranks],
        "available": [rank.available for rank in ranks],
        "on the host: weights": [rank.offloaded for rank in ranks],
        f"on the host: swap space ({plan.swap_tokens:,} tokens)": [rank.swap_space for rank in ranks],
    }
    return {label: sizes for label, sizes in rows.items() if any(sizes) or label == "available"}
