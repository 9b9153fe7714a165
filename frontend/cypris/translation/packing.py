"""Clients hand reasoning back in a field that is opaque to them. It is encoded, not encrypted: it is theirs anyway."""

import base64
import contextlib

_MARK = base64.b64encode(b"cypris").decode()


def pack(reasoning: str) -> str:
    return _MARK + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: object) -> str:
    """Nothing, if another server made it."""
    if isinstance(packed, str) and packed.startswith(_MARK):
        with contextlib.suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_MARK)).decode()
    return ""
