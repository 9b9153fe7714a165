"""What the pages show still fits the code. `make docs` checks their links."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from cypris.cli.main import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ("deploy", "docs", "engine_core", "frontend", "kernels", "proto", "tests", "workers")
MADE_BY_COMMANDS = ("site/",)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(*languages):
    return [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, (language, text) in enumerate(FENCE.findall(page.read_text()))
        if language in languages
    ]


def snippets():
    """Each line of a shell block, and each span of code in the text."""
    lines = [line for block in blocks("bash", "") for line in block.values[0].replace("\\\n", " ").splitlines()]
    spans = [span for page in PAGES for span in re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text()))]
    return sorted({" ".join(snippet.split()) for snippet in lines + spans})


SNIPPETS = snippets()


def named(pattern):
    found = {name for snippet in SNIPPETS for name in re.findall(pattern, snippet)}
    assert found, "the pattern finds nothing"
    return found


def cypris_commands():
    """Also those that `cypris bench --launch` is given. A bare `cypris yaml` only names the command."""
    commands = [shlex.split(snippet, comments=True) for snippet in SNIPPETS if snippet.startswith("cypris ")]
    commands += [shlex.split(word) for words in commands for word in words if word.startswith("cypris ")]
    return [pytest.param(words[1:], id=" ".join(words)) for words in commands if len(words) > 3]


class Parsed(Exception):
    """Ends a command before it does anything."""


@pytest.mark.parametrize("words", cypris_commands())
def test_a_command_parses(words, monkeypatch):
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, words, namespace=None):
        raise Parsed(parse(parser, words, namespace)[1])

    for method in ("parse_known_args", "parse_intermixed_args"):
        monkeypatch.setattr(argparse.ArgumentParser, method, parse_and_stop)
    with pytest.raises(Parsed) as parsed:
        COMMANDS[words[0]][1](argparse.ArgumentParser(allow_abbrev=False), words[1:])
    assert parsed.value.args == ([],)


def test_commands_and_flags_exist(capsys):
    for words in (["--help"], ["checkpoint", "--help"]):
        with pytest.raises(SystemExit):
            COMMANDS["bench"][1](argparse.ArgumentParser(), words)
    flags = set(re.findall(r"--\w[\w-]*", (ROOT / "docs/options.md").read_text() + capsys.readouterr().out))
    assert named(r"^(--\w[\w-]*\w)(?: |$)") <= flags
    assert named(r"^cypris ([a-z-]+)") <= COMMANDS.keys()


def test_make_targets_exist():
    assert named(r"^make ([a-z-]+)") <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_source_files_exist():
    """A page may leave out a path's first folders."""
    paths = [path for folder in SOURCE_FOLDERS for path in [ROOT / folder, *(ROOT / folder).rglob("*")]]
    present = "".join(f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}\n" for path in paths)
    files = {name for name in named(r"^\w[\w./-]*(?:\.py|\.c|\.sh|/)$") if not name.startswith(MADE_BY_COMMANDS)}
    assert [name for name in sorted(files) if f"/{name}\n" not in present] == []
    modules = {name.replace(".", "/") for name in named(r"python -m ((?:cypris|tests)[\w.]*)")}
    assert [name for name in modules if not re.search(rf"/{name}(\.py|/__main__\.py)\n", present)] == []


@pytest.mark.parametrize("text", blocks("python"))
def test_python_is_valid_and_defines_its_names(text):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", "-"]
    result = subprocess.run(command, input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("language", "load"), [("json", json.loads), ("toml", tomllib.loads), ("yaml", yaml.safe_load)]
)
def test_data_loads(language, load):
    assert {type(load(block.values[0])) for block in blocks(language)} == {dict}
