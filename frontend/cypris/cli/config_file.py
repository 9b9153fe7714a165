"""Finds the options in a YAML file, flat or in sections, and words each value as it would stand after its flag."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

from msgspec import inspect
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from cypris.cli.adapter_options import LISTS
from cypris.cli.flags import FileValue, Flag, read_switch
from cypris.cli.legacy import FOREIGN, Foreign
from cypris.cli.yaml_tree import MOST_BYTES, Tree, is_empty
from cypris.spelling import did_you_mean
from cypris_proto.config import NGRAM
from cypris_proto.errors import StartupError
from cypris_proto.text_files import read_text

NAME = re.compile(r"\w{1,80}", re.ASCII)


class ConfigFile:
    """`values` has what the file sets, by its place among the parsed arguments."""

    def __init__(self, name: str, text: str, flags: Sequence[Flag]) -> None:
        self._known: dict[str, Flag | Foreign] = {_key(flag.spelling): flag for flag in FOREIGN}
        self._known |= {_key(spelling): flag for flag in flags for spelling in flag.spellings}
        self._tree = Tree(name, text)
        self.values: dict[str, FileValue] = {}
        for document in self._tree.documents:
            self._read_section(document)

    @classmethod
    def at(cls, path: str, flags: Sequence[Flag]) -> Self:
        return cls(path, read_text(os.path.expanduser(path), MOST_BYTES), flags)

    def _read_section(self, section: Node) -> None:
        for key, value in self._entries(section):
            name = _key(key.value)
            source = f"{self._tree.place(key)}: {name}"
            if self._is_section(name, value):
                self._read_section(value)
            elif flag := self._known.get(name):
                self._set(flag, _wording(flag, value, source), source)
            elif (flag := self._known.get(name.removeprefix("no_"))) and flag.is_switch:
                if (word := _wording(flag, value, source)) and read_switch(word, source):
                    self._set(flag, "false", source)
            elif not NAME.fullmatch(name):
                raise self._tree.misfit(key)
            elif not is_empty(value):
                self._refuse(name, key, value)

    def _entries(self, node: Node) -> Iterator[tuple[Node, Node]]:
        if isinstance(node, SequenceNode):
            for item in node.value:
                yield from self._entries(item)
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                if not isinstance(key, ScalarNode):
                    raise self._tree.misfit(key)
                yield key, value
        elif not is_empty(node):
            raise self._tree.misfit(node)

    def _is_section(self, name: str, node: Node) -> bool:
        """It may have any name but that of an option which takes a map, however that is spelt."""
        maps = node.value if isinstance(node, SequenceNode) else [node]
        keys = [key.value for each in maps if isinstance(each, MappingNode) for key, _ in each.value]
        if not keys or did_you_mean(name, [key for key, flag in self._known.items() if _takes_map(flag)], 0.85):
            return False
        return name not in self._known or any(isinstance(key, str) and _key(key) in self._known for key in keys)

    def _set(self, flag: Flag | Foreign, word: str | None, source: str) -> None:
        if word is not None:
            place = flag.field if isinstance(flag, Flag) else flag.spelling
            if (earlier := self.values.setdefault(place, FileValue(word, source))) != word:
                raise StartupError(f"{source} is set twice, to different values (first at {earlier.source})")

    def _refuse(self, name: str, key: Node, value: Node) -> None:
        """It may also be a section whose first entry is mistyped."""
        unknown = f"{self._tree.place(key)}: there is no option {name!r}{did_you_mean(name, self._known)}"
        raise self._tree.typing_fault(value.start_mark.line) or StartupError(unknown)


def _key(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_").lower()


def _takes_map(flag: Flag | Foreign) -> bool:
    if isinstance(flag, Foreign):
        return not flag.is_switch
    return isinstance(flag.kind, inspect.DictType) or flag.field in LISTS


def _wording(flag: Flag | Foreign, node: Node, source: str) -> str | None:
    """None if the entry asks for nothing."""
    if is_empty(node):
        return None
    if isinstance(node, ScalarNode):
        word: str = node.value
        return None if isinstance(flag, Flag) and _means_unset(flag, word) else word
    if [item.value for item in node.value if isinstance(item, ScalarNode)] == ["ngram"] and not flag.is_list:
        return NGRAM  # Written without quotes, it is a list to YAML.
    if _takes_map(flag):
        return json.dumps(_data(node, as_text=isinstance(flag, Flag) and flag.field in (*LISTS, "speculative_config")))
    if flag.is_list and all(isinstance(item, ScalarNode) for item in node.value):
        return json.dumps([item.value for item in node.value if not is_empty(item)])
    takes = "one value or a list of them" if flag.is_list else "one value"
    raise StartupError(f"{source} takes {takes} (a value that starts with {{ or [ needs quotes)")


def _means_unset(flag: Flag, word: str) -> bool:
    """Aphrodite skips false and 0. So do we, wherever they are not a value of the option."""
    if word in ("0", "0.0"):
        try:
            flag.parse(word, "")
        except StartupError:
            return True
    return word.lower() == "false" and not flag.is_switch


def _data(node: Node, as_text: bool) -> Any:
    """As JSON would have it. A number counts as one in quotes too. `as_text` is for values that are parsed later."""
    if isinstance(node, MappingNode):
        return {str(_data(key, as_text)): _data(value, as_text) for key, value in node.value}
    if isinstance(node, SequenceNode):
        return [_data(item, as_text) for item in node.value]
    if as_text:
        return None if is_empty(node) else node.value
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(node.value)
    return None if is_empty(node) else {"true": True, "false": False}.get(node.value.lower(), node.value)
