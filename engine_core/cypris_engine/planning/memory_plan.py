"""Turns a model's description and the operator's options into the sizes that workers allocate."""

import logging

from cypris_engine.planning.budget import SHORTEST_LENGTH, Budget, Pool
from cypris_engine.planning.plan import Plan, RankPlan, advice, name_ranks, table
from cypris_engine.planning.remedies import estimate_width, find_remedies
from cypris_proto.byte_sizes import show_size
from cypris_proto.config import EngineConfig, ParallelConfig
from cypris_proto.description import ModelDescription, Sizes
from cypris_proto.errors import StartupError

USEFUL_LENGTH = 4096  # What remedies aim at, when no length was given and none fits.

log = logging.getLogger(__name__)


def plan_sizes(engine: EngineConfig, parallel: ParallelConfig, model: ModelDescription) -> Sizes:
    """Runs before any weight is read, so that a length that cannot fit fails at once."""
    plan = make_plan(engine, parallel, model)
    if not plan.fits:
        raise StartupError("\n".join([f"{plan.problem}.", table(plan), *plan.notes, advice(plan)]))
    log.info("The memory plan:\n%s", table(plan))
    for note in plan.notes:
        log.info("%s", note)
    for warning in plan.warnings:
        log.warning("%s", warning)
    if ways := advice(plan):
        log.info("%s", ways)
    return Sizes(
        max_model_len=plan.max_model_len,
        rows=plan.max_num_seqs,
        step_tokens=plan.max_num_batched_tokens,
        page_size=plan.block_size,
        pages=plan.kv_pages,
        host_pages=plan.swap_pages,
        stages=parallel.pipeline_parallel_size,
        state_pages=model.state_pages(plan.block_size),
        drafts=engine.speculation.drafts,
    )


def make_plan(engine: EngineConfig, parallel: ParallelConfig, model: ModelDescription) -> Plan:
    budget = Budget(engine, model)
    wanted = _wanted_length(budget)
    longest = budget.longest(wanted)
    if longest is None and not engine.max_model_len:
        wanted = min(wanted, USEFUL_LENGTH)
    length = engine.max_model_len or longest or wanted
    fits, is_short = length == longest, longest != wanted
    pages = max(budget.pages(length), budget.needed_pages(length))
    host_pages = budget.host_pages(length, pages)
    notes = [*_device_notes(budget), *_cache_notes(budget, length, pages)]
    return Plan(
        fits=fits,
        problem=None if fits else _problem(budget, length),
        architecture=model.architecture,
        parameters=model.parameters,
        dtype=model.dtype,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        max_model_len=length,
        max_num_seqs=budget.rows,
        max_num_batched_tokens=budget.step_tokens,
        block_size=budget.page_size,
        kv_pages=pages,
        kv_tokens=budget.tokens(pages, length),
        swap_pages=host_pages,
        swap_tokens=budget.tokens_in_all_groups(host_pages),
        ranks=_rank_plans(budget, length, pages, host_pages),
        wanted_model_len=wanted,
        remedies=find_remedies(budget, wanted) if is_short else [],
        estimated_tensor_parallel_size=estimate_width(budget, parallel, wanted) if is_short else None,
        notes=notes if is_short else notes + _length_notes(budget),
        warnings=_warnings(budget, length, wanted, host_pages) if fits else [],
    )


def _wanted_length(budget: Budget) -> int:
    given, model = budget.engine.max_model_len, budget.model
    if (wanted := given or model.default_length) > model.longest_length:
        raise StartupError(
            f"--max-model-len {wanted} is beyond the {model.longest_length} positions that this model reaches: "
            f"lower it{'' if budget.is_encoder else ', or extend the model with --rope-scaling'}"
        )
    if not budget.is_encoder or wanted <= budget.step_tokens:
        return wanted
    if given:
        raise StartupError(
            f"--max-model-len {given} is more than --max-num-batched-tokens {budget.step_tokens}, "
            "but an encoder reads a whole prompt in one step"
        )
    return budget.step_tokens


def _rank_plans(budget: Budget, length: int, pages: int, host_pages: int) -> list[RankPlan]:
    plans = {}
    for pool in budget.devices:
        allowance, taken = budget.allowance(pool), budget.taken(pool, length, pages)
        for number, rank in pool.ranks.items():
            total = budget.total(rank, length, pages)
            plans[number] = RankPlan(
                share=rank.share,
                device=rank.device.name,
                weights=rank.memory.weights,
                buffers=budget.buffers(rank, length),
                context=rank.memory.context,
                kv_cache=budget.cache(rank, pages),
                total=total,
                available=allowance * total // taken,
                offloaded=rank.memory.offloaded,
                swap_space=host_pages * budget.page_bytes(rank),
            )
    return [plans[number] for number in sorted(plans)]


def _problem(budget: Budget, length: int) -> str:
    engine, pages = budget.engine, budget.pages(length)
    for host in budget.overfull_hosts():
        return (
            f"--cpu-offload-gb {engine.cpu_offload_gb:g} does not fit: it puts {show_size(budget.offloaded(host))} "
            f"into the memory of {host.device.identity}, of which {show_size(host.device.free_bytes)} is free"
        )
    if budget.affordable_pages(SHORTEST_LENGTH) < budget.needed_pages(SHORTEST_LENGTH):
        return "the model does not fit"
    subject = f"--max-model-len {length}" if engine.max_model_len else f"a context of {length} tokens"
    if pages == budget.affordable_pages(length):
        return f"{subject} does not fit"
    if pages > budget.affordable_pages(length):
        room = budget.affordable_pages(length) * budget.widest_page
        return f"{_cache_flag(engine)} does not fit: there is room for {show_size(room)} of KV cache"
    return f"{subject} does not fit: {_cache_flag(engine)} holds {budget.tokens(pages, length):,} tokens"


def _cache_flag(engine: EngineConfig) -> str:
    """The one that decides the number of pages, when the device's memory does not."""
    if engine.num_gpu_blocks_override:
        return f"--num-gpu-blocks-override {engine.num_gpu_blocks_override}"
    if engine.kv_cache_memory:
        return f"--kv-cache-memory {engine.kv_cache_memory}"
    return f"--cpu-kvcache-space {engine.cpu_kvcache_space:g}"


def _device_notes(budget: Budget) -> list[str]:
    if budget.kind == "cpu":
        return []
    return [note for pool in budget.devices for note in _card_notes(budget, pool)]


def _card_notes(budget: Budget, pool: Pool) -> list[str]:
    notes, ranks = [], name_ranks(pool.ranks)
    if len(pool.ranks) > 1:
        notes.append(f"{ranks.capitalize()} share a card, and divide {show_size(budget.allowance(pool))} of it.")
    if budget.reachable(pool) < 0.95 * budget.share(pool):  # The driver keeps a little of every card.
        others = pool.device.total_bytes - budget.reachable(pool)
        notes.append(f"Other programs hold {show_size(others)} of the card of {ranks}, which limits the plan.")
    return notes


def _cache_notes(budget: Budget, length: int, pages: int) -> list[str]:
    """For a cache in which memory is not in proportion to tokens."""
    policies, notes = budget.policies, []
    context = f"a context of {length} tokens takes {show_size(budget.needed_pages(length) * budget.widest_page)}"
    if policies.slides and (short := budget.tokens_in_all_groups(pages)) < budget.tokens(pages, length):
        notes.append(
            f"Sliding windows keep only their last tokens, so {context}. The KV cache's tokens are counted in such "
            f"contexts; of those that are shorter than the window, it holds {short:,} tokens."
        )
    if policies.state_pages:
        state = show_size(policies.state_pages * budget.widest_page)
        notes.append(f"Each running request keeps {state} of recurrent state in the KV cache. With it, {context}.")
    if budget.is_encoder:
        notes.append("An encoder caches nothing: its KV cache serves only the steps under way, one layer at a time.")
    elif not policies.reuses_prefixes and budget.engine.enable_prefix_caching:
        notes.append("Prefix caching is off: recurrent layers keep no state for earlier positions.")
    return notes


def _length_notes(budget: Budget) -> list[str]:
    model = budget.model
    if budget.engine.max_model_len:
        return []
    if budget.is_encoder and budget.step_tokens < model.default_length:
        step = f"The context is the {budget.step_tokens} tokens of a step, since an encoder reads a prompt whole."
        return [f"{step} The model's own is {model.default_length}."]
    note = f"The context is the model's {model.default_length} tokens."
    if model.default_length < model.longest_length:
        note += f" Its RoPE scaling allows --max-model-len {model.longest_length}."
    return [note]


def _warnings(budget: Budget, length: int, wanted: int, host_pages: int) -> list[str]:
    warnings = []
    if length < wanted:
        warnings.append(f"The context is {length} tokens, the longest that fits. The model's own is {wanted}.")
    if budget.engine.swap_space and not budget.policies.reuses_prefixes:
        kind = "an encoder" if budget.is_encoder else "a model with recurrent layers"
        warnings.append(f"Ignoring --swap-space: it extends the prefix cache, which {kind} lacks.")
    if host_pages < budget.wanted_host_pages():
        warnings.append(
            f"--swap-space {budget.engine.swap_space:g} is more than the host can spare: "
            f"each rank gets {show_size(host_pages * budget.widest_page)}."
        )
    return warnings
