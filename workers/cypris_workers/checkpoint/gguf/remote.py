"""Reads the header of a GGUF file on the hub, and as little else of it as it can."""

from pathlib import Path

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.gguf.header import CutShortError, Header, parse_header, read_header
from cypris_workers.checkpoint.repository import Repository

FIRST_BYTES = 2**22  # A header takes 1 to 10 MB, nearly all of it for the vocabulary.
LONGEST_HEADER = 2**29
WAIT_SECONDS = 30


def hub_header(repository: Repository, name: str) -> Header:
    if repository.use_modelscope:
        raise StartupError(f"a GGUF file on ModelScope cannot be planned from afar: download {name}, and give its path")
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and a folder does not need it.

    cached = try_to_load_from_cache(repository.name, name, repository.download_dir, repository.revision)
    if isinstance(cached, str):
        return read_header(Path(cached))
    front = b""
    while True:
        wanted = max(FIRST_BYTES, 2 * len(front))
        front += _fetch_range(repository, name, len(front), wanted)
        try:
            return parse_header(Path(repository.name, name), front)
        except CutShortError:
            if len(front) < wanted or wanted >= LONGEST_HEADER:
                raise


def _fetch_range(repository: Repository, name: str, start: int, end: int) -> bytes:
    """Fewer bytes if the file ends first. A server that ignores the range is hung up on."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(repository.name, name, revision=repository.revision)
    headers = {**build_hf_headers(), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    try:
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=WAIT_SECONDS) as reply:
            hf_raise_for_status(reply)
            first, body = start if reply.status_code == 206 else 0, bytearray()
            for chunk in reply.iter_bytes():
                body += chunk
                if first + len(body) >= end:
                    break
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by release.
        raise repository.explain(error) from None
    return bytes(body[start - first : end - first])
