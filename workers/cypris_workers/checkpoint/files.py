"""Finds a model's files, downloading only those that are asked for."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cypris_proto.errors import StartupError

SMALL_FILES = ["*config.json", "*.index.json", "*token*.json", "chat_template.*"]


@dataclass(frozen=True)
class Repository:
    """A folder, or a model id on the Hugging Face hub."""

    name: str
    revision: str | None = None
    download_dir: str | None = None

    @property
    def may_be_on_hub(self) -> bool:
        """Whether the name has the form of a model id. A folder of that name still comes first."""
        return not self.name.startswith((".", "/", "~")) and self.name.count("/") < 2

    def fetch(self, patterns: list[str]) -> Path:
        """A folder that holds the matching files, if the model has any."""
        local = Path(self.name).expanduser()
        if local.is_dir():
            return local
        if local.exists():
            raise StartupError(f"{self.name} is a file, and is not read as GGUF: give the folder with config.json")
        if not self.may_be_on_hub:
            raise StartupError(f"the folder {os.path.abspath(local)} does not exist")
        return self._download(patterns)

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download  # Slow to import, and a folder does not need it.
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
                tqdm_class=VanishingBar,
            )
        except errors.GatedRepoError:
            raise StartupError(f"{self.name} is gated: accept its terms on the hub and set HF_TOKEN") from None
        except errors.RevisionNotFoundError:
            raise StartupError(f"{self.name} has no revision {self.revision!r}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise StartupError(f"{self.name} is neither a folder nor a model that the hub shows to you") from None
        except Exception as error:  # The hub's HTTP library, and so its errors, vary by release.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise StartupError(f"{self.name} is not a folder, and downloading it failed: {cause}") from None
        return Path(folder)


def read_text(path: Path) -> str:
    """UTF-8 with or without a byte order mark, or the UTF-16 that Windows tools write. Line ends become \\n."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8 text") from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        contents = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return contents
