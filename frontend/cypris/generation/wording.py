"""What a dialect provides for the way back, from deltas to its replies."""

from collections.abc import Iterable
from typing import Any, Protocol

from cypris.generation.choice import Delta


class Wording(Protocol):
    """How a dialect words one generation."""

    id: str

    def size(self, deltas: list[Delta]) -> int:
        """Roughly the bytes that wording these deltas next would write."""

    def whole(self, deltas: list[Delta]) -> dict[str, Any]: ...

    def chunks(self, deltas: list[Delta]) -> Iterable[dict[str, Any]]: ...

    def closing_chunks(self) -> Iterable[dict[str, Any]]: ...
