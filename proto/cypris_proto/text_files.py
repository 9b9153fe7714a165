"""Text as people save it."""

import os

from cypris_proto.errors import StartupError


def read_text(path: os.PathLike[str] | str, most_bytes: int | None = None) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path), most_bytes)


def decode_text(data: bytes, name: str, most_bytes: int | None = None) -> str:
    """UTF-8 with or without a byte order mark, or the UTF-16 that Windows tools write. Line ends become \\n."""
    if most_bytes is not None and len(data) > most_bytes:
        raise StartupError(f"{name} is larger than the limit of {most_bytes} bytes")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise StartupError(f"{name} is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
