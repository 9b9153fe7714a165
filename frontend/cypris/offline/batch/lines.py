"""From a batch file's bytes to request bodies, as far as that takes no model."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from cypris.bodies.lowering import check_fields
from cypris.embeddings import dialects
from cypris.errors import ApiError, BadRequestError
from cypris.http.body import MOST_BODY_BYTES
from cypris.openai.intake import read_fields
from cypris.openai.schema import ChatBody, CompletionBody

BODIES: dict[str, type[ChatBody | CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}
LONGEST_CUSTOM_ID = 1024

# What cannot be decoded becomes a lone surrogate, which fails its own line and no other.
codecs.register_error("cypris.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def numbered_lines(file: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, in UTF-8. Of one that is too long, only enough to show that."""
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "cypris.mark")
    for number, line in enumerate(iter(lambda: text.readline(MOST_BODY_BYTES + 1), ""), 1):
        rest, whole = line, len(line) <= MOST_BODY_BYTES or line.endswith("\n")
        while rest and not rest.endswith("\n"):
            rest = text.readline(MOST_BODY_BYTES)
        if line := line.removeprefix("\ufeff").strip() if whole else line:  # Joined files have a BOM each.
            yield number, line.encode(errors="surrogatepass")


class Envelope:
    """One line. Each step raises for its own faults, so that a bad request still has its id."""

    def __init__(self, line: bytes) -> None:
        if len(line) > MOST_BODY_BYTES:
            raise ApiError(413, f"it is larger than the limit of {MOST_BODY_BYTES} bytes")
        try:
            self._fields = msgspec.json.decode(line.decode(), type=dict[str, msgspec.Raw])
        except UnicodeError:
            raise BadRequestError(None, "it is not valid Unicode: save the file as UTF-8") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadRequestError(None, f"it is not one JSON object: {error}") from None

    def custom_id(self) -> str:
        if not 0 < len(custom_id := self._text("custom_id")) <= LONGEST_CUSTOM_ID:
            raise BadRequestError("custom_id", f"it is required, and has up to {LONGEST_CUSTOM_ID} characters")
        return custom_id

    def request(self) -> "Request":
        if self._text("method").upper() not in ("", "POST"):
            raise BadRequestError("method", "it must be POST")
        if (url := self._text("url")) not in BODIES and url not in dialects.BODIES:
            raise BadRequestError("url", f"it must be {' or '.join(BODIES)}, /v1/embeddings, /v1/score or /v1/rerank")
        if "body" not in self._fields:
            raise BadRequestError("body", "it is required")
        if url in dialects.BODIES:
            return Request(*dialects.read_fields(bytes(self._fields["body"]), dialects.BODIES[url]))
        body, ignored = read_fields(bytes(self._fields["body"]), BODIES[url])
        if body.stream:
            raise BadRequestError("stream", "a batch has only whole replies")
        check_fields(body)
        return Request(body, ignored)

    def _text(self, name: str) -> str:
        try:
            return msgspec.json.decode(self._fields.get(name, b"null"), type=str | None) or ""
        except msgspec.DecodeError:
            raise BadRequestError(name, "it must be a string") from None


@dataclass(frozen=True)
class Request:
    body: ChatBody | CompletionBody | dialects.Body
    ignored: list[str]  # Unknown fields.
