"""Downloads from ModelScope, through its own client."""

import logging
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from cypris_proto.errors import StartupError

log = logging.getLogger(__name__)


class ModelScope:
    """One revision of one model."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        # The client would otherwise ask an address that the hub names which cloud region it is in.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        try:
            import modelscope_hub
        except ImportError:
            raise StartupError("ModelScope needs its client: pip install 'cypris[modelscope]'") from None
        self._api = modelscope_hub.HubApi()
        self._name, self._revision = name, revision or "master"
        self._cache = download_dir and os.path.expanduser(download_dir)

    def list_files(self) -> list[str]:
        if self._listing is not None:
            return list(self._listing)
        folder = self._folder()
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def download(self, is_wanted: Callable[[str], bool]) -> Path:
        """File by file, because the client's own patterns match more than they say."""
        for name, (size, digest) in (self._listing or {}).items():
            if is_wanted(name):
                try:
                    self._api.download_file(
                        self._name,
                        "model",
                        name,
                        revision=self._revision,
                        cache_dir=self._cache,
                        expected_sha256=digest,
                        file_size=size,
                    )
                except Exception as error:  # The client lets those of the network and the disk through.
                    raise StartupError(f"downloading {name} of {self._name} from ModelScope failed: {error}") from None
        return self._folder()

    @cached_property
    def _listing(self) -> dict[str, tuple[int, str | None]] | None:
        """Each file's size and hash. None if the hub is out of reach, and the cache has the model."""
        from modelscope_hub import errors

        try:
            files = self._api.list_repo_files(self._name, "model", revision=self._revision)
        except (errors.NotExistError, errors.AuthenticationError, errors.PermissionDeniedError):
            raise StartupError(
                f"{self._name} is neither a folder nor a model that ModelScope shows to you at revision "
                f"{self._revision!r} (a private one needs MODELSCOPE_API_TOKEN)"
            ) from None
        except Exception as error:
            self._folder(f"is not a folder, and ModelScope did not list it: {str(error).partition(chr(10))[0]}")
            log.warning("ModelScope did not list the files of %s, so only those in the cache are known.", self._name)
            return None
        return {file.path: (file.size, file.sha256) for file in files if file.type != "tree"}

    def _folder(self, fault: str = "has none of the files that are needed on ModelScope") -> Path:
        from modelscope_hub import errors

        try:
            return self._api.download_repo(
                self._name, "model", revision=self._revision, cache_dir=self._cache, local_files_only=True
            )
        except errors.HubError:
            raise StartupError(f"{self._name} {fault}") from None
