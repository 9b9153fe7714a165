"""adapter_config.json. An option that is switched on is either understood, or refused by name."""

import math
from functools import lru_cache
from typing import Any

import msgspec
import regex  # type: ignore[import-untyped]
from msgspec import Struct

from cypris_proto.adapters import AdapterKind
from cypris_proto.errors import StartupError
from cypris_workers.adapters.files import CONFIG
from cypris_workers.checkpoint.bounds import Positive

Modules = list[str] | str | None  # Ends of paths, or one regular expression.

KINDS: dict[str, AdapterKind] = {"LORA": "lora", "PROMPT_TUNING": "soft prompt", "P_TUNING": "soft prompt"}
OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
# They tell of its origin or its training, or of what its tensors show as well.
HARMLESS = """
    peft_type peft_version task_type base_model_name_or_path revision auto_mapping inference_mode model_type
    lora_dropout fan_in_fan_out bias ensure_weight_tying layers_pattern merge_weights runtime_config megatron_core
    qalora_group_size loftq_config eva_config corda_config astra_config lora_ga_config
    lora_dtype lorap_lr_ratio lorap_emb_lr
    token_dim num_layers num_attention_heads num_transformer_submodules prompt_tuning_init prompt_tuning_init_text
    tokenizer_name_or_path tokenizer_kwargs
    encoder_reparameterization_type encoder_hidden_size encoder_num_layers encoder_dropout
"""
UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "lora_bias": "a bias in LoRA's own layers",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeating layers",
    "target_parameters": "adapting experts or other bare parameters",
    "enable_lora": "the merged layers of peft 0.2",
    "megatron_config": "Megatron's layers",
    "arrow_config": "routing between adapters",
    "kasa_config": "KaSA",
}
MATCH_SECONDS = 1


class SoftPromptSettings(Struct):
    num_virtual_tokens: Positive


class LoraSettings(Struct):
    """The defaults are peft's. A `path` is that of a module in the model that it was trained on."""

    r: Positive = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, Positive] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: Modules = None
    exclude_modules: Modules = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    init_lora_weights: bool | str | None = None

    @property
    def highest_rank(self) -> int:
        return max([self.r, *(self.rank_pattern or {}).values()])

    @property
    def lowest_rank(self) -> int:
        return min([self.r, *(self.rank_pattern or {}).values()])

    def rank_of(self, path: str) -> int:
        return int(_by_pattern(self.rank_pattern, path, self.r))

    def scale_of(self, path: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, path, self.lora_alpha), self.rank_of(path)
        if not math.isfinite(alpha):
            raise StartupError(f"{CONFIG} gives {path} the alpha {alpha}")
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def check_targeted(self, path: str) -> None:
        """peft would pass over the tensors of any other layer, without a word."""
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        numbers = {int(part) for part in path.split(".") if part.isdecimal()}
        leaves_out = {
            "target_modules": self.target_modules not in (None, "all-linear") and not _names(self.target_modules, path),
            "exclude_modules": _names(self.exclude_modules, path),
            "layers_to_transform": layers and numbers.isdisjoint(layers) and path not in (self.target_modules or ()),
        }
        if option := next((option for option, does in leaves_out.items() if does), None):
            raise StartupError(f"it has tensors for {path}, which the {option} of {CONFIG} leaves out")

    def is_copied(self, path: str) -> bool:
        """Whether peft trains a copy of the module, which is then tied to no other."""
        return path.endswith(tuple(self.modules_to_save or ()))

    def trained_tokens(self, path: str) -> list[int]:
        if not isinstance(indices := self.trainable_token_indices or [], dict):
            return indices
        return next((tokens for end, tokens in indices.items() if path.endswith(end)), [])


def read_settings(config: dict[str, Any], kind: AdapterKind) -> LoraSettings | SoftPromptSettings:
    if (own := KINDS.get(method := str(config.get("peft_type")))) is None:
        raise StartupError(f"{CONFIG} has the peft_type {method}, and only {', '.join(KINDS)} are supported")
    if own != kind:
        flag = "--lora-modules" if own == "lora" else "--prompt-adapters"
        raise StartupError(f"{CONFIG} has the peft_type {method}: load it with {flag}, or by the routes for its kind")
    if (task := config.get("task_type")) in OTHER_TASKS:
        raise StartupError(f"{CONFIG} has the task_type {task}, so it does not generate text")
    settings = _convert(config, kind)
    known = {*settings.__struct_fields__, *HARMLESS.split()}
    for option in (option for option, value in config.items() if value and option not in known):
        if option in UNSUPPORTED:
            raise StartupError(f"{CONFIG} sets {option}, but {UNSUPPORTED[option]} is not supported")
        if not option.startswith("_"):
            raise StartupError(f"{CONFIG} sets {option}, which is not supported: remove it if only training needs it")
    if isinstance(init := config.get("init_lora_weights"), str) and init.lower() not in INITS_THAT_KEEP_THE_BASE:
        raise StartupError(
            f"{CONFIG} has the init_lora_weights {init!r}, so it needs changed base weights: save it with peft's "
            "path_initial_model_for_weight_conversion, or serve the changed base and set the option to true"
        )
    return settings


def check_rank(rank: int, most: int | None) -> None:
    if most and rank > most:
        raise StartupError(f"it has rank {rank}, and --max-lora-rank is {most}")


def check_virtual_tokens(count: int, most: int) -> None:
    if 0 < most < count:
        raise StartupError(f"it has {count} virtual tokens, and --max-prompt-adapter-token is {most}")


def _convert(config: dict[str, Any], kind: AdapterKind) -> LoraSettings | SoftPromptSettings:
    try:
        if kind == "lora":
            return msgspec.convert(config, LoraSettings, strict=False)
        return msgspec.convert(config, SoftPromptSettings, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{CONFIG} is not valid: {error}") from None


def _by_pattern(patterns: dict[str, int] | dict[str, float] | None, path: str, default: float) -> float:
    """The first that matches the whole path, or all of it after a dot."""
    return next((value for key, value in (patterns or {}).items() if _matches(rf"(.*\.)?({key})", path)), default)


def _names(modules: Modules, path: str) -> bool:
    if isinstance(modules, str):
        return _matches(modules, path)
    return f".{path}".endswith(tuple(f".{end}" for end in modules or ()))


def _matches(pattern: str, path: str) -> bool:
    """Unlike `re`, this library lets the steps run meanwhile, and can give up."""
    try:
        return bool(_compiled(pattern).fullmatch(path, timeout=MATCH_SECONDS, concurrent=True))
    except (regex.error, TimeoutError) as error:
        raise StartupError(f"{CONFIG} has a pattern that cannot be matched, {pattern!r}: {error}") from None


_compiled = lru_cache(2048)(regex.compile)  # Some tools write a pattern for each layer, and the library keeps 500.
