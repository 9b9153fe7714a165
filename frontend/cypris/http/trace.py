"""What a request is called in its reply's headers and in the log."""

import random
import re
from dataclasses import dataclass

from starlette.types import Scope

from cypris.errors import ApiError

ID_HEADER = "x-request-id"
TRACE = "cypris.trace"

_RANDOM = random.Random()  # An id is no secret, and `secrets` would give up the GIL for each request.
_SANE_ID = re.compile(rb"[\w.:/=+@-]{1,128}")


@dataclass
class Trace:
    sent_id: str  # The client's or a proxy's. It is only ever shown: nothing is filed under it.
    own_id: str  # The reply's `id`, once there is a reply that has one.
    error: ApiError | None = None

    @classmethod
    def of_request(cls, sent_id: bytes = b"") -> "Trace":
        return cls(sent_id.decode() if _SANE_ID.fullmatch(sent_id) else "", f"req-{_RANDOM.randbytes(16).hex()}")

    @property
    def id(self) -> str:
        return self.sent_id or self.own_id

    @property
    def title(self) -> str:
        return f"{self.sent_id} ({self.own_id})" if self.sent_id else self.own_id

    def fields(self, **more: object) -> dict[str, object]:
        """For a log record's `extra`."""
        return {"request_id": self.id, "reply_id": self.own_id, **more}


def trace_of(scope: Scope) -> Trace:
    trace: Trace = scope[TRACE]
    return trace
