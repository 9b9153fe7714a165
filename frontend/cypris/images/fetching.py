"""Fetches one request's remote images. Errors name a host at most: the rest of a URL may be a secret."""

import asyncio
import socket
import zlib
from urllib.parse import quote

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from cypris import __version__
from cypris.errors import BadRequestError
from cypris.images.addresses import AllowedHosts
from cypris.images.pictures import Picture

MOST_BYTES = 64 * 2**20  # These two are for all of a request's images together.
MOST_SECONDS = 20.0
MOST_REDIRECTS = 5
MOST_CONNECTIONS = 8

_HEADERS = {"user-agent": f"Cypris/{__version__}", "accept": "image/*,*/*;q=0.5", "accept-encoding": "identity"}
_REDIRECTS = (301, 302, 303, 307, 308)
_URL_SIGNS = "%!$&'()*+,/:;=?@[]"


class _RefusedError(Exception):
    pass


class _Resolver(aiohttp.ThreadedResolver):
    """The connection goes to the very addresses that it has checked, so a name cannot change in between."""

    def __init__(self, allowed: AllowedHosts) -> None:
        super().__init__()
        self._allowed = allowed

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        if reachable := [each for each in found if self._allowed.may_reach(each["host"])]:
            return reachable
        raise _RefusedError(f"{host[:100]!r} has no public address, and --allowed-media-domains lists none that it has")


async def fetch_all(pictures: list[Picture], allowed: AllowedHosts) -> None:
    """Each one's file takes the place of its URL."""
    connector = aiohttp.TCPConnector(resolver=_Resolver(allowed), limit=MOST_CONNECTIONS)
    async with aiohttp.ClientSession(
        connector=connector,
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        trust_env=False,
    ) as session:
        fetcher = _Fetcher(session, allowed)
        try:
            async with asyncio.TaskGroup() as group:
                for picture in pictures:
                    group.create_task(fetcher.fill(picture))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def _as_written(text: str) -> URL:
    """yarl would respell the escapes of the path and the query, and a signed URL holds only as it was signed."""
    url, written = URL(text), URL(text, encoded=True)
    path, query = (
        quote(part, _URL_SIGNS, errors="surrogateescape") for part in (written.raw_path, written.raw_query_string)
    )
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


class _Fetcher:
    def __init__(self, session: aiohttp.ClientSession, allowed: AllowedHosts) -> None:
        self._session, self._allowed, self._room = session, allowed, MOST_BYTES

    async def fill(self, picture: Picture) -> None:
        try:
            async with asyncio.timeout(MOST_SECONDS):
                picture.source = await self._follow(_as_written(picture.source))
            return
        except _RefusedError as error:
            problem = str(error)
        except TimeoutError:
            problem = f"it took more than the limit of {MOST_SECONDS:g} s"
        except aiohttp.ClientSSLError:
            problem = "its host's TLS certificate or handshake is not valid"
        except aiohttp.ClientConnectorError:
            problem = "its host was not found, or took no connection"
        except ValueError:
            problem = "its URL, or one that it redirects to, is not valid"
        except (aiohttp.ClientError, OSError, zlib.error):
            problem = "its host's answer was malformed or cut short"
        raise BadRequestError(picture.where, f"the image was not fetched: {problem}")

    async def _follow(self, url: URL) -> bytes:
        for _ in range(MOST_REDIRECTS + 1):
            self._check(url)
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response)
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    raise _RefusedError(f"its host answered with status {response.status}")
                url = url.join(_as_written(response.headers["location"]))
        raise _RefusedError(f"it has more than the limit of {MOST_REDIRECTS} redirects")

    def _check(self, url: URL) -> None:
        if url.scheme not in ("http", "https"):
            raise _RefusedError("it redirects to a URL that is neither http nor https")
        if url.raw_user is not None or url.raw_password is not None:
            raise _RefusedError("a URL must not hold a user or a password")
        if not self._allowed.has_host(host := url.raw_host or ""):
            raise _RefusedError(f"--allowed-media-domains does not allow the host {host[:100]!r}")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        self._require(response.content_length or 0)
        chunks = []
        async for chunk in response.content.iter_any():
            self._spend(len(chunk))
            chunks.append(chunk)
        file = b"".join(chunks)
        if response.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip", "deflate"):  # Though unasked.
            self._room += len(file)
            file = await asyncio.to_thread(zlib.decompressobj(32 + zlib.MAX_WBITS).decompress, file, self._room + 1)
            self._spend(len(file))
        return file

    def _spend(self, size: int) -> None:
        self._require(size)
        self._room -= size

    def _require(self, size: int) -> None:
        if size > self._room:
            raise _RefusedError(f"a request's remote images have more than the limit of {MOST_BYTES} bytes")
