"""Turns a model's description and the operator's options into the sizes that workers allocate."""

import logging

from cypris_engine.planning.budget import Budget
from cypris_engine.planning.notes import cache_notes, device_notes, length_notes, problem_of, warnings_of
from cypris_engine.planning.plan import Plan, RankPlan, advice, table
from cypris_engine.planning.remedies import estimate_width, find_remedies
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
    notes = [*device_notes(budget), *cache_notes(budget, length, pages)]
    return Plan(
        fits=fits,
        problem=None if fits else problem_of(budget, length),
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
        notes=notes if is_short else notes + length_notes(budget),
        warnings=warnings_of(budget, length, wanted, host_pages) if fits else [],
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
