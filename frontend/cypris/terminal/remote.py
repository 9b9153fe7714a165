"""A server's OpenAI API, as the terminal clients use it."""

import contextlib
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from cypris_proto.errors import StartupError

LISTING_SECONDS = 10
MOST_BYTES = 2**20  # Of an error, a list of models, or an event.
THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class RemoteError(StartupError):
    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Piece(msgspec.Struct):
    """A chunk's choice, from either route."""

    text: str | None = None
    delta: _Message | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        return (self.delta.content if self.delta else self.text) or ""

    @property
    def reasoning(self) -> str:
        return (self.delta and (self.delta.reasoning_content or self.delta.reasoning)) or ""


class _Chunk(msgspec.Struct):
    choices: list[Piece] = []
    error: Any = None


class _Card(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Card]


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise RemoteError("the API key has characters that a header cannot carry")
        self._api_key = api_key
        with self._explained():
            address = urlsplit(self.url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise RemoteError(f"--url {url} is not an address such as http://127.0.0.1:2242")
        proxies = urllib.request.ProxyHandler({} if address.hostname in THIS_MACHINE else None)
        self._opener = urllib.request.build_opener(proxies)

    def model_names(self) -> list[str]:
        with self._explained(), self._open("models", None, LISTING_SECONDS) as response:
            return [card.id for card in msgspec.json.decode(response.read(MOST_BYTES), type=_Listing).data]

    def stream(self, route: str, body: dict[str, Any]) -> Generator[Piece, None, None]:
        """Closing the iterator hangs up, which stops the generation."""
        with self._explained(), self._open(route, json.dumps(body | {"stream": True}).encode(), None) as response:
            while line := response.readline(MOST_BYTES):
                if not line.startswith(b"data:"):
                    continue
                if (event := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                if (chunk := msgspec.json.decode(event, type=_Chunk)).error:
                    raise _refusal(event)
                yield from chunk.choices[:1]
        raise RemoteError("the server hung up before the reply was complete")

    def _open(self, route: str, body: bytes | None, seconds: float | None) -> http.client.HTTPResponse:
        request = urllib.request.Request(f"{self.url}/v1/{route}", body, {"content-type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("authorization", f"Bearer {self._api_key}")
        try:
            response: http.client.HTTPResponse = self._opener.open(request, timeout=seconds)
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 401:
                    problem = "refused the API key" if self._api_key else "needs an API key"
                    raise RemoteError(f"the server {problem}: give it with --api-key or CYPRIS_API_KEY") from None
                raise _refusal(error.read(MOST_BYTES), f"{request.full_url} answered {error.code}") from None
        return response

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except urllib.error.URLError as error:
            remedy = "Start one with `cypris run MODEL`, or give its --url"
            raise RemoteError(f"no server answers at {self.url} ({error.reason}). {remedy}") from None
        except msgspec.DecodeError as error:
            raise RemoteError(f"{self.url} does not speak OpenAI's API ({error}): check --url") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RemoteError(f"the connection to {self.url} failed: {error}") from None


def _refusal(raw: bytes, context: str = "the reply failed") -> RemoteError:
    with contextlib.suppress(ValueError):
        match msgspec.json.decode(raw):
            case {"error": {"message": str(message)} as error} | ({"message": str(message)} as error):
                return RemoteError(f"{context}: {message}", error.get("code"))
    return RemoteError(f"{context}: {raw[:200].decode(errors='replace')}")
