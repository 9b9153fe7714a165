"""Reads the files in which sentence-transformers keeps a model's settings, as its releases 1 to 6 write them."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cypris_proto.errors import StartupError
from cypris_proto.pooling import ScoreActivation
from cypris_proto.text_files import read_text
from cypris_workers.checkpoint.base import Weights
from cypris_workers.checkpoint.bounds import Size
from cypris_workers.checkpoint.json_files import parse_json
from cypris_workers.checkpoint.repository import Repository
from cypris_workers.checkpoint.tensor_files import list_tensors
from cypris_workers.pooling.head import ACTIVATIONS
from cypris_workers.pooling.recipe import Dense, Mode, Normalize, Recipe, Stage, Truncate

Contents = TypeVar("Contents")

MODULES, GENERAL = "modules.json", "config_sentence_transformers.json"
OLD_MODES: dict[str, Mode] = {  # In the order in which they are joined.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
SCORES: dict[str, ScoreActivation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
# Settings of the Transformer module that change its input or the model.
UNFOLLOWED = ["query_length", "document_length", "query_expansion", "processing_kwargs", "tokenizer_name_or_path"]
UNFOLLOWED += ["config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"]


class _Module(Struct):
    type: str
    path: Annotated[str, Meta(pattern=r"^(\w[\w.-]*)?$", max_length=63)] = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _General(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


class _Transformer(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None


class _Pooling(Struct):
    pooling_mode: Mode | Annotated[list[Mode], Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _Dense(Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    use_residual: bool = False


class SentenceFiles:
    def __init__(self, folder: Path | None, repository: Repository) -> None:
        """`folder` has the checkpoint's small files, with modules.json if there is one."""
        self._folder, self._repository = folder, repository
        self.exist = bool(folder and (folder / MODULES).exists())

    def recipe(self, plain: Recipe) -> Recipe:
        """`plain` is what the architecture gives by itself."""
        if not self.exist:
            return self._cutting(plain, None)
        _check_order(modules := [module for module in self._read(MODULES, list[_Module]) if module.kind != "Dropout"])
        others = modules[1:]
        configured = [module for module in others if module.kind != "Normalize"]
        self._fetch([GENERAL, *(f"{module.path}/config.json" for module in configured)])
        general, own = self._read(GENERAL, _General, required=False), self._transformer()
        recipe = self._pooled(others, general) if others else plain
        prompts = {name: text for name, text in (general.prompts or {}).items() if text is not None}
        if general.default_prompt_name not in (None, *prompts):
            raise StartupError(f"{GENERAL} has the default prompt {general.default_prompt_name!r}, but not its text")
        if recipe.task == "score" and general.activation_fn:
            recipe = replace(recipe, activation=score_activation(general.activation_fn, GENERAL))
        return replace(
            self._cutting(recipe, own.max_seq_length),
            lower_case=own.do_lower_case,
            prompts=prompts,
            default_prompt=general.default_prompt_name,
        )

    def _pooled(self, modules: list[_Module], general: _General) -> Recipe:
        keys = self._read(name := f"{modules[0].path}/config.json", dict[str, Any])
        pooling = self._read(name, _Pooling)
        modes = pooling.pooling_mode or [mode for key, mode in OLD_MODES.items() if keys.get(key)] or "mean"
        stages: list[Stage] = [self._dense(each.path) if each.kind == "Dense" else Normalize() for each in modules[1:]]
        scores = general.model_type == "CrossEncoder"
        return Recipe(
            modes=(modes,) if isinstance(modes, str) else tuple(modes),
            stages=(*stages, Truncate(general.truncate_dim)) if general.truncate_dim else tuple(stages),
            side_weights=partial(self._weights, [module.path for module in modules if module.kind == "Dense"]),
            task="score" if scores else "embed",
            activation="sigmoid" if scores else "none",
            pools_prompt=pooling.include_prompt,
        )

    def _dense(self, path: str) -> Dense:
        dense = self._read(name := f"{path}/config.json", _Dense)
        if (activation := _torch_class(dense.activation_function)) not in ACTIVATIONS:
            raise StartupError(
                f"{name} has the activation {dense.activation_function}, and not {', '.join(ACTIVATIONS)}"
            )
        if dense.use_residual:
            raise StartupError(f"{name} has use_residual, which is not supported")
        return Dense(f"{path}/linear", dense.in_features, dense.out_features, activation, dense.bias)

    def _transformer(self) -> _Transformer:
        assert self._folder
        name = min(
            (path.name for path in self._folder.glob("sentence_*_config.json")), default="sentence_bert_config.json"
        )
        keys, own = self._read(name, dict[str, Any], required=False), self._read(name, _Transformer, required=False)
        for key in UNFOLLOWED:
            if keys.get(key) and keys[key] != {"trust_remote_code": True}:
                raise StartupError(f"{name} has {key}, which is not supported")
        if "message" in (own.modality_config or {}):
            raise StartupError(f"{name} puts inputs through the chat template (the modality 'message'): not supported")
        return own

    def _cutting(self, recipe: Recipe, longest: int | None) -> Recipe:
        """Adds how the tokenizer cuts long texts. One without a limit states 1e30."""
        keys = self._read("tokenizer_config.json", dict[str, Any], required=False)
        if not longest and isinstance(limit := keys.get("model_max_length"), int | float) and 1 <= limit < 2**31:
            longest = int(limit)
        is_left = keys.get("truncation_side") == "left"
        return replace(recipe, longest=longest, truncation_side="left" if is_left else "right")

    def _weights(self, paths: list[str]) -> Weights:
        weights: Weights = {}
        for path in paths:
            files = (self._fetch([f"{path}/{name}"]) for name in ("model.safetensors", "pytorch_model.bin"))
            if not (found := next(filter(None, files), None)):
                raise StartupError(f"{self._repository.name} has no weights in {path}")
            weights |= {f"{path}/{key}": tensor for key, tensor in list_tensors(found[0]).items()}
        return weights

    def _fetch(self, names: list[str]) -> list[Path]:
        """Returns those that exist."""
        assert self._folder
        if not all((self._folder / name).exists() for name in names) and not Path(self._repository.name).is_file():
            self._folder = self._repository.fetch(names)
        return [self._folder / name for name in names if (self._folder / name).exists()]

    def _read(self, name: str, kind: type[Contents], *, required: bool = True) -> Contents:
        path = self._folder / name if self._folder else None
        try:
            text = read_text(path) if path and (required or path.exists()) else "{}"
            return msgspec.convert(parse_json(text), kind)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise StartupError(f"cannot follow {path}: {error}") from None


def score_activation(path: str, file: str) -> ScoreActivation:
    if (name := _torch_class(path)) not in SCORES:
        raise StartupError(f"{file} has the activation {path}, and not {', '.join(SCORES)}")
    return SCORES[name]


def _torch_class(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def _check_order(modules: list[_Module]) -> None:
    allowed = [("Transformer",), ("Pooling",), *[("Dense", "Normalize")] * len(modules)]
    for module, kinds in zip(modules, allowed, strict=False):
        if module.kind not in kinds or (module.kind == "Transformer" and module.path):
            raise StartupError(
                f"{MODULES} has {module.type}{f' in {module.path}' if module.path else ''}. What is supported is a "
                "Transformer in the top folder, then Pooling, then any of Dense and Normalize"
            )
