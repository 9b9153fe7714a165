"""Reads the speculation options, and folds vLLM's --speculative-config into them."""

import json

from cypris.cli.flags import Given, build_group, decode_json
from cypris.cli.legacy import OFF, drop_idle, drop_off
from cypris.spelling import did_you_mean
from cypris_proto.config import ParallelConfig, SpeculationConfig
from cypris_proto.errors import StartupError

SPECULATION_SWITCHES = ("speculative_model", "speculative_config", "speculative_method")
FOR_LOOKUP = ("ngram_prompt_lookup_max", "ngram_prompt_lookup_min")
FOR_A_MODEL = ("speculative_revision", "speculative_model_quantization", "speculative_draft_tensor_parallel_size")

# The keys of --speculative-config.
FIELDS = {
    "method": "speculative_method",
    "model": "speculative_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "fixed_draft_length": "fixed_draft_length",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    "revision": "speculative_revision",
    "quantization": "speculative_model_quantization",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "max_model_len": "speculative_max_model_len",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
}
IGNORED_KEYS = """
    attention_backend code_revision disable_logprobs disable_mqa_scorer disable_padded_drafter_batch draft_sample_method
    enforce_eager moe_backend posterior_alpha posterior_threshold use_local_argmax_reduction
""".split()  # noqa: SIM905
# Refused unless they are off, or have one of these values.
REFUSED_KEYS = {
    "acceptance_method": ("rejection_sampler",),
    "rejection_sample_method": ("standard", "strict", "probabilistic"),
    "synthetic_acceptance_rates": (),
    "synthetic_acceptance_length": (),
    "parallel_drafting": (),
    "speculative_token_tree": (),
    "draft_load_config": (),
}


def read_speculation(given: dict[str, Given], parallel: ParallelConfig, notes: list[str]) -> SpeculationConfig:
    """`notes` gains what has no effect."""
    drop_off(given, SPECULATION_SWITCHES)
    if config := given.pop("speculative_config", None):
        _fold(config, given, notes)
        drop_off(given, SPECULATION_SWITCHES)
    switches = build_group(SpeculationConfig, {field: given[field] for field in given.keys() & SPECULATION_SWITCHES})
    if not switches.drafts:
        if config:
            raise StartupError(f"{config.source} needs a model, or the method ngram")
        notes += drop_idle(given, list(given), "without --speculative-model")
    elif switches.looks_up:
        notes += drop_idle(given, FOR_A_MODEL, "n-gram lookup has no model")
    else:
        notes += drop_idle(given, FOR_LOOKUP, "a model drafts, so nothing is looked up")
    speculation = build_group(SpeculationConfig, given)
    if speculation.drafts and parallel.pipeline_parallel_size > 1:
        raise StartupError(
            "speculative decoding (--speculative-model) does not work with --pipeline-parallel-size above 1: "
            "use --tensor-parallel-size"
        )
    if (ranks := speculation.speculative_draft_tensor_parallel_size) not in (1, parallel.tensor_parallel_size):
        raise StartupError(
            f"{given['speculative_draft_tensor_parallel_size'].source} is {ranks}, but must be 1 or equal "
            f"--tensor-parallel-size, which is {parallel.tensor_parallel_size}"
        )
    return speculation


def _fold(config: Given, given: dict[str, Given], notes: list[str]) -> None:
    if not isinstance(keys := decode_json(config.word, config.source), dict):
        raise StartupError(f'{config.source} takes a JSON object, such as {{"method": "ngram"}}')
    for key, value in keys.items():
        word, source = value if isinstance(value, str) else json.dumps(value), f"{config.source}: {key}"
        if key not in (known := [*FIELDS, *IGNORED_KEYS, *REFUSED_KEYS]):
            raise StartupError(f"{config.source} has no key {key[:80]!r}{did_you_mean(key, known)}")
        if value is None:
            continue
        if key in IGNORED_KEYS:
            notes.append(f"{source} (it changes no result here)")
        elif key in FIELDS:
            mine = Given("ngram" if (key, word) == ("method", "ngram_gpu") else word, source, config.standing)
            other = given.setdefault(FIELDS[key], mine)
            if other.standing == mine.standing and other.word != mine.word:
                raise StartupError(f"{source} and {other.source} differ: give only one")
            given[FIELDS[key]] = min(other, mine, key=lambda each: each.standing)
        elif word.lower() not in (*OFF, *REFUSED_KEYS[key]):
            raise StartupError(f"{source} is not supported: drafts form one chain, and are verified exactly")
