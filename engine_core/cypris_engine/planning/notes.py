"""What a plan says in words: why it does not fit, and what an operator should know of one that does."""

from cypris_engine.planning.budget import SHORTEST_LENGTH, Budget, Pool
from cypris_engine.planning.plan import name_ranks
from cypris_proto.byte_sizes import show_size
from cypris_proto.config import EngineConfig


def problem_of(budget: Budget, length: int) -> str:
    engine, pages = budget.engine, budget.pages(length)
    if hosts := budget.overfull_hosts():
        host = hosts[0]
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


def device_notes(budget: Budget) -> list[str]:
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


def cache_notes(budget: Budget, length: int, pages: int) -> list[str]:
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


def length_notes(budget: Budget) -> list[str]:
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


def warnings_of(budget: Budget, length: int, wanted: int, host_pages: int) -> list[str]:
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
