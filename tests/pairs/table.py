"""The features, the variants of each that are tried, and what does not go together. Any other pair must work.

The servers, the tests and docs/features.md all come from here.
"""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch

from tests.support import packers
from tests.support.families import CASES

row = dataclass(frozen=True, eq=False, repr=False)


@row
class Feature:
    name: str
    evidence: str  # That it was in effect. test_working.py has a check for each.


@row
class Variant:
    feature: Feature
    name: str
    flags: tuple = ()  # {folder} is where checkpoints.py writes.
    detail: Any = None  # For the code that writes or asks for this feature.


@row
class Model:
    name: str
    features: tuple[Feature, ...]  # Those that it cannot do without.
    text: tuple[str, dict]  # The language model's type and settings.
    tower: str | None = None  # A key of tests/support/families/vision.py.
    window: dict = field(default_factory=dict)  # Settings that give it one.


@row
class Restriction:
    sides: tuple[Feature | Variant | Model, Feature | Variant | Model]
    reason: str
    words: tuple[str, str]  # The message's names for the two sides.
    starts: bool = False  # The message is then a warning.


QUANTIZATION = Feature("quantization", "The log names the format, and the checkpoint has no other copy of the weights")
FP8_CACHE = Feature("FP8 cache", "The logprobs are far from those without the cache's rounding and scales")
TP = Feature("TP", "A process runs for each rank, and holds some of the heads")
PP = Feature("PP", "A process runs for each rank, and holds some of the layers")
LORA = Feature("LoRA", "The logprobs are far from those without the adapter")
SPECULATION = Feature("speculation", "The metrics count both accepted and rejected drafts")
GRAMMARS = Feature("grammars", "`re` or `jsonschema` accepts the text, though the request favours a forbidden letter")
MOE = Feature("MoE", "The logprobs are far from those with one expert for each token")
WINDOW = Feature("sliding window", "The logprobs are far from those without the window")
IMAGES = Feature("images", "The logprobs are far from those for another image")
RECOVERY = Feature("recovery", "New workers finish the stream, and it equals an undisturbed one")
FEATURES = (QUANTIZATION, FP8_CACHE, TP, PP, LORA, SPECULATION, GRAMMARS, MOE, WINDOW, IMAGES, RECOVERY)
PAIRS = tuple(combinations(FEATURES, 2))


def _format(name, in_the_log, packer, **settings):
    return Variant(QUANTIZATION, name, detail=(packer, settings, in_the_log))


def _lora(name, **options):
    return Variant(LORA, name, ("--lora-modules", "adapter={folder}/adapter"), options)


def _drafter(name, source, *flags):
    counts = ("--num-speculative-tokens", 3, "--fixed-draft-length")
    return Variant(SPECULATION, name, ("--speculative-model", source, *counts, *flags))


WORD = "[a-c]{3}"
WORDS = {"type": "array", "items": {"type": "string", "pattern": f"^{WORD}$"}, "minItems": 24, "maxItems": 24}
LAYERS = r"model\.(language_model\.)?layers\.\d+\.(self_attn|mlp)\.[a-z]+_proj"
BLOCKS = packers.eight_bits(torch.float8_e4m3fn, (128, 32), "weight_scale_inv")
EAGLE = _drafter("EAGLE-3", "{folder}/head")

# A feature's first variant stands for it where the pair runs alone.
VARIANTS = (
    _format("GPTQ with act-order", "GPTQ 4-bit", packers.gptq(order="shared"), quant_method="gptq", desc_act=True),
    _format("AWQ", "AWQ 4-bit", packers.awq(), quant_method="awq", group_size=32),
    _format("FP8 in blocks", "FP8", BLOCKS, quant_method="fp8", weight_block_size=[128, 32]),
    Variant(FP8_CACHE, "e4m3", ("--kv-cache-dtype", "fp8"), torch.float8_e4m3fn),
    Variant(FP8_CACHE, "e5m2", ("--kv-cache-dtype", "fp8_e5m2"), torch.float8_e5m2),
    Variant(TP, "two ranks", ("--tensor-parallel-size", 2), 2),
    Variant(PP, "two stages", ("--pipeline-parallel-size", 2), 2),
    _lora("on attention and dense MLPs", target_modules=LAYERS),
    _drafter("n-gram lookup", "[ngram]"),
    _drafter("a draft model", "{folder}/draft"),
    EAGLE,
    Variant(GRAMMARS, "a regular expression", detail={"guided_regex": f"({WORD}-){{40}}"}),
    Variant(GRAMMARS, "a JSON schema", detail={"guided_json": WORDS}),
    Variant(WINDOW, "shorter than the prompt"),
    Variant(RECOVERY, "a worker is killed", detail="cypris_workers"),
    Variant(RECOVERY, "the core is killed", detail="cypris_engine"),
)

MISTRAL, MIXTRAL, SLIDING = ("mistral", {"sliding_window": None}), CASES["mixtral"], {"sliding_window": 56}
QWEN_SLIDING = SLIDING | {"use_sliding_window": True}
OLMOE = Model("OLMoE", (MOE,), ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": None}))

# The first that has a pair's features serves it where it runs alone.
MODELS = (
    Model("Mistral", (), MISTRAL, window=SLIDING),
    Model("Mixtral", (MOE,), MIXTRAL, window=SLIDING),
    Model("gpt-oss", (MOE, WINDOW), CASES["gpt-oss"]),
    OLMOE,
    Model("Qwen2.5-VL", (IMAGES,), (None, {}), "qwen2_5_vl", QWEN_SLIDING | {"max_window_layers": 1}),
    Model("Gemma 3", (IMAGES, WINDOW), (None, {}), "gemma3"),
    Model("LLaVA on Mixtral", (IMAGES, MOE), MIXTRAL, "llava", SLIDING),
    Model("InternVL on Qwen3-MoE", (IMAGES, MOE), CASES["qwen3-moe"], "internvl", QWEN_SLIDING),
)

FALLBACK = "A model that runs [through transformers](models.md#other-decoders)"
RESTRICTIONS = (
    Restriction(
        (PP, SPECULATION),
        "No drafter works across stages. Use TP.",
        ("--pipeline-parallel-size", "speculative decoding"),
    ),
    Restriction(
        (PP, OLMOE),
        f"{FALLBACK} cannot be cut into stages. Use TP.",
        ("--pipeline-parallel-size", "OlmoeForCausalLM"),
    ),
    Restriction(
        (PP, Model("BLIP-2", (IMAGES,), (None, {}), "blip2")),
        "Its language model, OPT, runs through transformers. Use TP.",
        ("--pipeline-parallel-size", "has no native family"),
    ),
    Restriction(
        (EAGLE, OLMOE),
        f"{FALLBACK} does not show its layers to a head. Use another drafter.",
        ("EAGLE-3", "OlmoeForCausalLM"),
    ),
    Restriction(
        (TP, _drafter("a split EAGLE-3 head", "{folder}/head", "--speculative-draft-tensor-parallel-size", 2)),
        "Each rank runs all of the head. Leave out `--speculative-draft-tensor-parallel-size`.",
        ("tensor-parallel-size", "EAGLE-3"),
    ),
    Restriction(
        (SPECULATION, Model("Jamba", (MOE,), CASES["jamba"])),
        "Recurrent layers cannot take back a rejected draft.",
        ("speculative decoding", "JambaForCausalLM"),
    ),
    Restriction(
        (_lora("on routed experts", target_modules=[], target_parameters=["experts.down_proj"]), MOE),
        "Only linear layers are adapted, which includes shared experts. Merge the adapter into the model.",
        ("adapter", "experts"),
    ),
    Restriction(
        (_lora("on the vision tower", target_modules=r".*(visual.*qkv|layers.*q_proj)"), IMAGES),
        "The adapter changes only the language model, so images get the base's features. Merge it into the model.",
        ("adapter", "vision tower"),
        starts=True,
    ),
)


def refusal_of(pair):
    """The restriction that holds for every variant of both features, if there is one."""
    return next((each for each in RESTRICTIONS if set(each.sides) == set(pair)), None)
