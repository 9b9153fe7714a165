"""A checkpoint's names for a model's tensors, by the renamings that transformers applies when it loads one."""

import re
from collections.abc import Collection
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, rename_source_key

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.expert_sources import EXPERT_PARTS, of_experts
from cypris_workers.checkpoint.sources import CODES, Source, changed

STALE_MASKS = (".attention.bias", ".attn.bias", ".masked_bias")


class Names:
    def __init__(self, whole: Any, unused: list[str], scalars: Collection[str]) -> None:
        """`unused` are the paths of modules that never run. `scalars` have an axis only in the model."""
        self._unused = tuple(f"{path}." for path in unused)
        transforms = get_model_conversion_mapping(whole)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if each not in self._converters]
        self._prefix, self._own = whole.base_model_prefix, dict.fromkeys(whole.state_dict(), True)
        self._scalars = scalars
        self._useless = whole._keys_to_ignore_on_load_unexpected or ()
        self._stored: Collection[str] = ()
        self._keys: dict[str, str] = {}  # The checkpoint's names, by the model's.

    def source(self, name: str, shape: tuple[int, ...], stored: Collection[str]) -> Source:
        if stored is not self._stored:
            self._stored, self._keys = stored, {self._renamed(key): key for key in _as_if_plain(stored)}
            self._check_unconverted()
        source = of_experts(name, shape, self._keys, ("w1", "w3", "w2") if stored else EXPERT_PARTS)
        first = source.name.format(0)
        key = self._keys.get(first, first)
        if name in self._scalars:
            return changed(key, (), (1,), lambda scalar: scalar[None])
        return source._replace(name=".{}.".join(key.rsplit(".0.", 1)) if source.experts else key)

    def ignores(self, key: str) -> bool:
        name = self._renamed(key)
        is_useless = any(re.search(pattern, each) for pattern in self._useless for each in (key, name))
        is_unused = any(f"{each}.".startswith(self._unused) for each in (name, f"{self._prefix}.{name}"))
        return is_useless or is_unused or key.endswith(STALE_MASKS)

    def _renamed(self, key: str) -> str:
        name: str = rename_source_key(key, self._renamings, [], self._prefix, self._own)[0]
        return key if key in self._own and name not in self._own else name

    def _check_unconverted(self) -> None:
        """Experts may be stored one by one. Whatever else transformers computes from a checkpoint, we do not."""
        for converter in self._converters:
            merges = all(isinstance(step, MergeModulelist | Concatenate) for step in converter.operations)
            for name, key in self._keys.items():
                if merges and ".experts." in name:
                    continue
                if converter.rename_source_key(name)[1] and not self.ignores(key):
                    raise StartupError(f"transformers rearranges {key} when it loads it, which the fallback does not")


def _as_if_plain(stored: Collection[str]) -> list[str]:
    """A quantized layer goes by the name of its weight."""
    parts = (key.rpartition(".") for key in stored)
    return [f"{layer}.weight" if kind in CODES else f"{layer}{dot}{kind}" for layer, dot, kind in parts]
