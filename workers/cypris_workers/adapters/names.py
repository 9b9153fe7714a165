"""Which of our layers an adapter's module is.

peft names the modules of transformers' model, whatever the checkpoint's format. So these names are a family's for a
plain checkpoint, and their rows are in the order in which we keep them, also where a GGUF file has another.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from cypris_workers.adapters.targets import adaptable
from cypris_workers.checkpoint.sources import Source
from cypris_workers.loading.matching import Whole

Table = Literal["embedding", "head"]

# What lies around the text model differs with its class, with a vision tower, and with the release of transformers.
WRAPPERS = re.compile(r"((base_model|model|language_model|text_model|llm|transformer)\.)*")


class LayerNames:
    def __init__(self, whole: Whole, stored: Mapping[str, Source]) -> None:
        """`stored` has the checkpoint's own sources, whose names may be those of an older transformers."""
        family, model, layers = whole.family, whole.model, adaptable(whole.model)
        shapes = whole.shapes_with_head()
        sources = {name: family.source(name, shape, ()) for name, shape in shapes.items() if name.endswith(".weight")}
        self._ignores = family.ignores
        self._spellings = {_bare(stored[name].name): _bare(sources[name].name) for name in stored.keys() & sources}
        self._spellings |= {(bare := _bare(source.name)): bare for source in sources.values()}
        self._tables: dict[str, Table] = {
            _bare(sources[model.embedding_name].name): "embedding",
            _bare(sources[model.head_name].name): "head",
        }
        self._parts: dict[str, dict[str, Source]] = defaultdict(dict)
        for path in layers:
            self._parts[_bare(sources[f"{path}.weight"].name)][path] = sources[f"{path}.weight"]

    def parts(self, path: str) -> dict[str, Source]:
        """By our paths: the layers whose rows this module has. Empty if it is none that can be adapted."""
        return self._parts.get(self._spelled(path), {})

    def table(self, path: str) -> Table | None:
        return self._tables.get(self._spelled(path))

    def exists(self, path: str) -> bool:
        return bool(self._spelled(path)) or ".experts" in path

    def is_idle(self, path: str) -> bool:
        """Whether it belongs to a part that text never passes, such as a vision tower."""
        return not self._spelled(path) and self._ignores(f"{path}.weight")

    def _spelled(self, path: str) -> str:
        return self._spellings.get(_bare(path), "")


def _bare(name: str) -> str:
    return WRAPPERS.sub("", name.removesuffix(".weight"), count=1)
