"""Turns the tensors that peft saved into a `Lora` or a `SoftPrompt`. Each of them is used, or refused by name."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.nn.functional import pad

from cypris_proto.config import AdapterConfig
from cypris_proto.errors import StartupError
from cypris_workers.adapters.files import Saved
from cypris_workers.adapters.names import LayerNames, Table
from cypris_workers.adapters.settings import LoraSettings, SoftPromptSettings, check_rank, check_virtual_tokens
from cypris_workers.adapters.token_rows import BaseTable, SavedRows, read_token_rows
from cypris_workers.adapters.weights import Lora, LowRank, SoftPrompt
from cypris_workers.checkpoint.sources import Source, unpacked
from cypris_workers.checkpoint.stored import Stored, some

# What follows a module's path in a key, and what that tensor is to the module. The first that fits counts.
ENDINGS = {
    "down": r"lora_A(\.default)?\.weight|lora_embedding_A(\.default)?",
    "up": r"lora_B(\.default)?\.weight|lora_embedding_B(\.default)?",
    "trained": r"token_adapter\.trainable_tokens_delta(\.default)?",
    "original": r"original_module\.weight",  # Some releases save it beside its trained copy.
    "copy": r"modules_to_save(\.default)?\.weight",
    "base": r"(token_adapter\.)?base_layer\.weight",
    "whole": r"weight",
    "bias": r"(base_layer\.)?bias",
}
KEY = re.compile(rf"(?:base_model\.model\.)?(?P<path>.+?)\.(?:{'|'.join(f'(?P<{k}>{v})' for k, v in ENDINGS.items())})")
LONGEST_KEY = 512
ADDED: dict[Table, str] = {"embedding": "input_embeddings", "head": "output_embeddings"}  # In Aphrodite's file.


@dataclass
class _Module:
    path: str = ""
    tensors: dict[str, Saved] = field(default_factory=dict)  # By the keys of ENDINGS.

    @property
    def table(self) -> Saved | None:
        return self.tensors.get("copy") or self.tensors.get("whole") or self.tensors.get("base")


def read_soft_prompt(
    settings: SoftPromptSettings, tensors: Mapping[str, Saved], width: int, options: AdapterConfig
) -> SoftPrompt:
    if others := tensors.keys() - {"prompt_embeddings"}:
        raise StartupError(f"it has {some(others)}, but a soft prompt may have only prompt_embeddings")
    if not tensors:
        raise StartupError("it has no prompt_embeddings")
    check_virtual_tokens(count := settings.num_virtual_tokens, options.max_prompt_adapter_token)
    return SoftPrompt(tensors["prompt_embeddings"].check(count, width).finite())


@dataclass(frozen=True)
class LoraReader:
    names: LayerNames
    tables: Mapping[Table, BaseTable]
    tied: bool
    options: AdapterConfig

    def read(self, settings: LoraSettings, tensors: Mapping[str, Saved]) -> Lora:
        layers, tables = self._sort({key: saved for key, saved in tensors.items() if key not in ADDED.values()})
        rows = {table: self._saved_rows(settings, tables, table, tensors.get(key)) for table, key in ADDED.items()}
        vocab_size = self._vocab_size(tables, rows)
        parts: dict[str, LowRank] = {}
        for module in layers:
            settings.check_targeted(module.path)
            sources = self.names.parts(module.path)
            whole = self._low_rank(settings, module, *next(iter(sources.values())).shape)
            if twice := parts.keys() & sources.keys():
                raise StartupError(f"it adapts {min(twice)} under two names, of which one is {module.path}")
            parts |= {path: replace(whole, up=_rows(source, module, whole.up)) for path, source in sources.items()}
        embedding, head = (self._of_table(settings, tables[table], table, vocab_size) for table in ADDED)
        embedding_rows, head_rows = (
            read_token_rows(rows[table], self.tables[table], vocab_size, self.options.extra_tokens) for table in ADDED
        )
        if not (parts or embedding or head or embedding_rows or head_rows):
            raise StartupError("it matches no layer of the model: none of its tensors changes the text model")
        return Lora(parts, vocab_size, embedding, head, embedding_rows, head_rows)

    def idle_keys(self, tensors: Mapping[str, Saved]) -> list[str]:
        """Those that `read` skips, because text never passes their modules."""
        return [key for key in tensors if (match := KEY.fullmatch(key)) and self.names.is_idle(match["path"])]

    def _sort(self, tensors: Mapping[str, Saved]) -> tuple[list[_Module], dict[Table, _Module]]:
        by_path: dict[str, _Module] = {}
        for key, saved in tensors.items():
            if len(key) > LONGEST_KEY or not (match := KEY.fullmatch(key)):
                raise StartupError(f"{saved} is no tensor of a plain LoRA")
            if not self.names.is_idle(path := match["path"]):
                by_path.setdefault(path, _Module(path)).tensors[str(match.lastgroup)] = saved
        layers, tables = [], defaultdict[Table, _Module](_Module)
        for path, module in by_path.items():
            if bias := module.tensors.get("bias"):
                raise StartupError(f"it has {bias.key}, but trained biases (the option bias) are not supported")
            if table := self.names.table(path):
                tables[table] = _Module(path, tables[table].tensors | module.tensors)
            elif others := [saved.key for kind, saved in module.tensors.items() if kind not in ("down", "up")]:
                raise StartupError(f"it has {others[0]}, but modules_to_save may have only the embedding and the head")
            else:
                layers.append(module)
        self._check_adaptable([module.path for module in layers])
        return layers, tables

    def _check_adaptable(self, paths: list[str]) -> None:
        strays = [path for path in paths if not self.names.parts(path)]
        if absent := [path for path in strays if not self.names.exists(path)]:
            cause = "it matches no layer of the model" if absent == paths else "it was made for another model"
            raise StartupError(f"{cause}: this one has no {some(absent)}")
        if strays:
            raise StartupError(
                f"it adapts {some(strays)}, but only linear layers can be adapted, and no routed experts, routers, "
                "experts' gates or kv_b_proj"
            )

    def _saved_rows(
        self, settings: LoraSettings, tables: Mapping[Table, _Module], table: Table, added: Saved | None
    ) -> SavedRows:
        """As in peft, tied tables share what is loaded into either, and the head follows the embedding's tokens."""
        own, other = tables[table], tables["head" if table == "embedding" else "embedding"]
        shared = other.table if self.tied and not settings.is_copied(other.path) else None
        trainer = other if self.tied and table == "head" and "trained" not in own.tensors else own
        trained, ids = trainer.tensors.get("trained"), settings.trained_tokens(trainer.path)
        rows = SavedRows(own.table or shared, added, trained, tuple(ids) if trained else ())
        rows.check(self.tables[table])
        return rows

    def _vocab_size(self, tables: Mapping[Table, _Module], rows: Mapping[Table, SavedRows]) -> int:
        """The tables may have been resized for its training, in either direction."""
        base = self.tables["embedding"].rows
        sizes = {each.whole.shape[0] for each in rows.values() if each.whole}
        sizes |= {base + each.added.shape[0] for each in rows.values() if each.added}
        if len(sizes) > 1:
            raise StartupError(f"its saved tables disagree: they have {min(sizes)} and {max(sizes)} tokens")
        factors = (tables["embedding"].tensors.get("down"), 1), (tables["head"].tensors.get("up"), 0)
        sizes = sizes or {saved.check(None, None).shape[axis] for saved, axis in factors if saved}
        size = max(sizes or {base, *(token + 1 for each in rows.values() for token in each.trained_ids)})
        if size - base > (most := self.options.extra_tokens):
            raise StartupError(f"it adds {size - base} tokens, and --lora-extra-vocab-size is {most}")
        return size

    def _of_table(self, settings: LoraSettings, module: _Module, table: Table, vocab_size: int) -> LowRank | None:
        """With Aphrodite's file of added tokens, it may cover only the base's."""
        base, is_head = self.tables[table], table == "head"
        if not module.tensors.keys() & {"down", "up"}:
            return None
        by_token = module.tensors.get("up" if is_head else "down")
        covered = base.rows if by_token and base.rows in by_token.shape and base.rows < vocab_size else vocab_size
        if is_head:
            own = self._low_rank(settings, module, covered, base.width)
            return replace(own, up=pad(own.up, (0, 0, 0, vocab_size - covered)))
        own = self._low_rank(settings, module, base.width, covered)
        return replace(own, down=pad(own.down, (0, vocab_size - covered)))

    def _low_rank(self, settings: LoraSettings, module: _Module, outputs: int, inputs: int) -> LowRank:
        if not ((down := module.tensors.get("down")) and (up := module.tensors.get("up"))):
            raise StartupError(f"it lacks lora_{'B' if down else 'A'} of {module.path}")
        check_rank(rank := settings.rank_of(module.path), self.options.max_lora_rank)
        down, up = down.check(rank, inputs), up.check(outputs, rank)
        return LowRank(down.finite(), up.finite(), settings.scale_of(module.path))


def _rows(source: Source, module: _Module, up: Tensor) -> Tensor:
    """A module may join several of our layers. They take its factor's rows as they take its weight's."""
    saved = module.tensors["up"]
    return unpacked(source.take(Stored(saved.path, saved.key, saved.shape, saved.dtype, lambda: up))).read()
