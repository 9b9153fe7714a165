"""Reads YAML as a tree of text. No object is constructed and no type is guessed, so `no` and `0123` stay as written."""

import re

import yaml

from cypris_proto.errors import StartupError

MOST_BYTES = 2**20  # Of the file, and of its values once aliases are expanded.
MOST_VALUES = 10_000
DEEPEST_NESTING = 16
LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader  # libyaml takes tabs wherever YAML does.
PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
CRAMPED = re.compile(r"[ -]*[a-zA-Z][\w-]*(:[^\s/]|:/[^/]| *=)")


class Tree:
    def __init__(self, path: str, text: str) -> None:
        self._path = path
        self._lines = re.split("[\n\x85\u2028\u2029]", text)  # As YAML counts them.
        self._values = self._bytes = 0
        try:
            self._check_events(text)
            self.documents: list[yaml.Node] = list(yaml.compose_all(text, LOADER))
        except yaml.MarkedYAMLError as error:
            raise self._explain(error) from None
        except yaml.YAMLError:
            raise StartupError(f"{path} has control characters: save it as UTF-8 text") from None
        for document in self.documents:
            self._count(document, 0)

    def place(self, node: yaml.Node) -> str:
        return self._line(node.start_mark.line)

    def misfit(self, node: yaml.Node) -> StartupError:
        """For what stands where `key: value` should."""
        return self.typing_fault(node.start_mark.line) or StartupError(
            f"{self.place(node)}: expected key: value (a value that starts with {{ or [ needs quotes)"
        )

    def _line(self, index: int) -> str:
        return f"{self._path}, line {index + 1}"

    def _check_events(self, text: str) -> None:
        """Before the tree is built, which recurses."""
        depth = 0
        for event in yaml.parse(text, LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            place = self._line(event.start_mark.line if event.start_mark else 0)
            if depth > DEEPEST_NESTING:
                raise StartupError(f"{place}: values are nested more than {DEEPEST_NESTING} deep")
            if (tag := getattr(event, "tag", None)) and not PLAIN_TAG.fullmatch(tag):
                raise StartupError(f"{place}: YAML tags are not read (a value that starts with ! needs quotes)")
            if isinstance(event, yaml.ScalarEvent) and event.anchor and not event.value:
                raise StartupError(f"{place}: a value that starts with & needs quotes")

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        self._bytes += len(node.value)
        if self._values > MOST_VALUES or self._bytes > MOST_BYTES or depth > DEEPEST_NESTING:
            raise StartupError(
                f"{self.place(node)}: with its aliases, the file is over the limit of {MOST_VALUES} values, "
                f"{MOST_BYTES} bytes or {DEEPEST_NESTING} levels"
            )
        if isinstance(node, yaml.CollectionNode):
            for child in node.value:
                for part in child if isinstance(child, tuple) else [child]:
                    self._count(part, depth + 1)

    def _explain(self, error: yaml.MarkedYAMLError) -> StartupError:
        """The library's own message quotes the line, which may hold a key."""
        last = error.problem_mark.line if error.problem_mark else 0
        first = error.context_mark.line if error.context_mark and "scanning" in str(error.context) else last
        if fault := self.typing_fault(first) or self.typing_fault(last):
            return fault
        if "mapping values" in str(error.problem):  # The line above may have swallowed this one's key.
            above = [index for index in range(last) if self._lines[index].strip()[:1] not in ("", "#")]
            if above and (fault := self.typing_fault(above[-1])):
                return fault
        problem = re.sub(r" '[^']{4,}'", "", str(error.problem))
        advice = "check the indentation, and put single quotes around values with *, \\, : or other signs"
        return StartupError(f"{self._line(first)}: not valid YAML ({problem}): {advice}")

    def typing_fault(self, index: int) -> StartupError | None:
        line = self._lines[index] if index < len(self._lines) else ""
        if re.match(r"[ -]*\t", line):
            return StartupError(f"{self._line(index)}: YAML is indented with spaces, and this line has a tab")
        if "\N{NO-BREAK SPACE}" in line:
            return StartupError(f"{self._line(index)}: replace the no-break spaces, as web pages have, with plain ones")
        if line.startswith("```"):
            return StartupError(f"{self._line(index)}: remove the lines of backticks, which are Markdown")
        if CRAMPED.match(line):
            return StartupError(f"{self._line(index)}: write a colon and a space after the key, as in port: 8000")
        return None


def is_empty(node: yaml.Node) -> bool:
    """Nothing, or only names with nothing, as in the placeholders of Aphrodite's sample file."""
    if isinstance(node, yaml.ScalarNode):
        return not node.value or (not node.style and node.value in ("~", "null", "Null", "NULL", "None"))
    if isinstance(node, yaml.MappingNode):
        return not node.flow_style and all(is_empty(value) for _, value in node.value)
    return all(map(is_empty, node.value))
