"""Finds a model's files, downloading only those that are asked for."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cypris_proto.config import ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.modelscope import ModelScope

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = ["*token*.json", "chat_template.*", TOOL_TEMPLATE]
CONFIG_FILES = ["*config.json", "*.index.json", "modules.json"]
SMALL_FILES = [*CONFIG_FILES, *TOKENIZER_FILES]


@dataclass(frozen=True)
class Repository:
    """A folder, or a model id on the Hugging Face hub or on ModelScope."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    use_modelscope: bool = False
    ignored: tuple[str, ...] = ()  # Patterns of weight files.

    @classmethod
    def of(cls, options: ModelConfig) -> Self:
        return cls(
            options.model, options.revision, options.download_dir, options.use_modelscope, options.ignore_patterns
        )

    @cached_property
    def modelscope(self) -> ModelScope:
        return ModelScope(self.name, self.revision, self.download_dir)

    @property
    def may_be_on_hub(self) -> bool:
        """Whether the name has the form of a model id. A folder of that name still comes first."""
        return not self.name.startswith((".", "/", "~")) and self.name.count("/") < 2

    def fetch(self, patterns: list[str], unwanted: Sequence[str] = ()) -> Path:
        """A folder that holds the matching files, if the model has any. Subfolders count only if a pattern has one."""
        local = Path(os.path.expanduser(self.name))
        if local.is_dir():
            return local
        if local.exists():
            raise StartupError(f"{self.name} is a file, and is not read as GGUF: give the folder with config.json")
        if not self.may_be_on_hub:
            raise StartupError(f"the folder {os.path.abspath(local)} does not exist")
        return self._download(patterns, [*unwanted, *_strays(patterns)])

    def explain(self, error: Exception) -> StartupError:
        """Why a request to the hub failed."""
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return StartupError(f"{self.name} is gated: accept its terms on the hub and set HF_TOKEN")
        if isinstance(error, errors.RevisionNotFoundError):
            return StartupError(f"{self.name} has no revision {self.revision!r}")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return StartupError(f"{self.name} is neither a folder nor a model that the hub shows to you")
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return StartupError(f"{self.name} is not a folder, and downloading it failed: {cause}")

    def _download(self, patterns: list[str], unwanted: list[str]) -> Path:
        if self.use_modelscope:
            return self.modelscope.download(lambda name: matches(name, patterns) and not matches(name, unwanted))
        from huggingface_hub import snapshot_download  # Slow to import, and a folder does not need it.
        from huggingface_hub.utils.tqdm import tqdm

        class VanishingBar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                options |= {"leave": False, "disable": not sys.stderr.isatty()}
                super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

            def close(self) -> None:
                super().close()
                if sys.stderr.isatty():
                    print(end="\r", file=sys.stderr, flush=True)  # A nested bar leaves the cursor at the line's end.

        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self.download_dir,
                allow_patterns=patterns,
                ignore_patterns=unwanted,
                tqdm_class=VanishingBar,
            )
        except Exception as error:  # The hub's HTTP library, and so its errors, vary by release.
            raise self.explain(error) from None
        return Path(folder)


def _strays(patterns: list[str]) -> list[str]:
    """What the patterns without a folder would also match in subfolders, since a star matches slashes."""
    if not any("/" in each for each in patterns):
        return ["*/*"]
    return [f"*/*{Path(each).suffix}" for each in patterns if each.startswith("*") and "/" not in each]


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
