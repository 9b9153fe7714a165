"""Remote images. The rules for addresses are pure functions, and all else runs against a mock on loopback."""

import asyncio
import gzip
from urllib.parse import quote

import pytest
from aiohttp import web

from cypris.errors import BadRequestError
from cypris.images import fetching
from cypris.images.addresses import AllowedHosts
from cypris.images.pictures import Picture
from cypris_proto.config import HttpConfig
from cypris_proto.errors import StartupError
from tests.support.image_files import mock_host

PRIVATE = "127.0.0.1 127.8.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 224.0.0.1"
PRIVATE += " 255.255.255.255 ::1 :: fe80::1 fe80::1%eth0 fd00::1 ff02::1"
PRIVATE += " ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"


@pytest.mark.parametrize(
    ("listed", "allowed", "refused"),
    [
        ("", "", "a.example 1.2.3.4"),
        ("A.example", "a.example a.example.", "b.a.example ba.example a.example.org"),
        ("*.a.example", "b.a.example c.b.a.example", "a.example ba.example"),
        ("bücher.example", "xn--bcher-kva.example", "bucher.example"),
        ("10.0.0.1 [fd00::1]", "10.0.0.1 fd00:0::1", "10.0.0.2 012.0.0.1 167772161"),
        ("localhost", "localhost", "127.0.0.1"),
        ("*", "a.example 1.2.3.4 2600::1", f"{PRIVATE} 127.1 2130706433 0177.0.0.1"),
    ],
)
def test_hosts(listed, allowed, refused):
    hosts = AllowedHosts(HttpConfig(allowed_media_domains=tuple(listed.split())).allowed_media_domains)
    assert list(filter(hosts.has_host, [*allowed.split(), *refused.split(), ""])) == allowed.split()


@pytest.mark.parametrize(
    ("listed", "reached"),
    [("* a.example", ""), ("10.1.2.3", "10.1.2.3"), ("localhost", "127.0.0.1 127.8.0.1 ::1")],
)
def test_a_name_leads_only_to_public_or_listed_addresses(listed, reached):
    hosts = AllowedHosts(listed.split())
    assert list(filter(hosts.may_reach, PRIVATE.split())) == reached.split()
    assert all(map(hosts.may_reach, ["1.2.3.4", "2600::1", "64:ff9b::102:304"]))


@pytest.mark.parametrize("entry", ["https://a.example", "a.example:80", "a.example,b.example", "*a.example"])
def test_an_entry_that_could_never_match_fails_the_start(entry):
    with pytest.raises(StartupError, match="--allowed-media-domains takes hosts"):
        HttpConfig(allowed_media_domains=(entry,))


def fetch(*urls, allowed="127.0.0.1", seen=None):
    async def answer(request):
        ([] if seen is None else seen).append(request)
        match request.path.split("/")[1:]:
            case ["bytes", count]:
                return web.Response(body=b"x" * int(count))
            case ["packed", count]:
                return web.Response(body=gzip.compress(b"x" * int(count)), headers={"content-encoding": "gzip"})
            case ["to"]:
                headers = {"location": request.query.get("url", "/to"), "set-cookie": "a=b"}
                return web.Response(status=302, headers=headers)
            case ["echo", *_]:
                return web.Response(text=request.raw_path)
            case ["endless", size]:
                await (response := web.StreamResponse()).prepare(request)
                while True:
                    await response.write(b"x" * int(size))
                    await asyncio.sleep(0.02)
        return web.Response(status=404, text="secret")

    async def run():
        async with mock_host(answer) as port:
            pictures = [Picture.at(url.replace("PORT", str(port)), f"part {index}") for index, url in enumerate(urls)]
            await fetching.fetch_all(pictures, AllowedHosts(allowed.split()))
        return [picture.source for picture in pictures]

    return asyncio.run(run())


HOST, NAMED = "http://127.0.0.1:PORT", "http://localhost:PORT"


def test_files_come_through_redirects_with_no_credentials_or_proxy(monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login a password b")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("http_proxy", "no proxy at all")
    urls, seen = (f"{NAMED}/to?url=/bytes/3", f"{NAMED}/packed/5"), []
    assert fetch(*urls, allowed="localhost", seen=seen) == [b"xxx", b"xxxxx"]
    assert len(seen) == 3 and not any({"Cookie", "Authorization"} & set(request.headers) for request in seen)


def test_a_signed_url_keeps_its_spelling():
    signed = "/echo/a%3Ab%28%7e%2F//c,d?name=UTF-8%27%27a%2Fb%3a&key=a+b%2B/c%3D"
    redirects = [f"{HOST}/to?url={quote(start + signed, safe='')}" for start in ("", HOST)]
    assert fetch(HOST + signed, *redirects) == [signed.encode()] * 3
    assert fetch(f"{HOST}/echo/é b?c=d e#f") == [b"/echo/%C3%A9%20b?c=d%20e"]


@pytest.mark.parametrize(
    ("url", "allowed", "problem", "requests"),
    [
        (f"{HOST}/bytes/1", "localhost", "does not allow the host '127.0.0.1'", 0),
        (f"{HOST}/bytes/1", "*", "does not allow the host", 0),
        (f"{NAMED}/bytes/1", "*", "'localhost' has no public address", 0),
        (f"{HOST}/to?url={NAMED}/secret", "127.0.0.1", "does not allow the host 'localhost'", 1),
        (f"{HOST}/to?url=file:secret", "127.0.0.1", "neither http nor https", 1),
        (f"{HOST}/to", "127.0.0.1", "limit of 5 redirects", 6),
        ("http://a:secret@127.0.0.1:PORT/bytes/1", "127.0.0.1", "a user or a password", 0),
        (f"{HOST}/to?url=//a:secret@127.0.0.1:PORT/bytes/1", "127.0.0.1", "a user or a password", 1),
        (f"{HOST}/to?url=//localhost:PORT/secret", "127.0.0.1", "does not allow the host 'localhost'", 1),
        ("http://[secret", "127.0.0.1", "is not valid", 0),
        ("https://127.0.0.1:PORT/secret", "127.0.0.1", "TLS|no connection", 0),
        (f"{HOST}/secret", "127.0.0.1", "status 404", 1),
        (f"{HOST}/bytes/1001", "127.0.0.1", "limit of 1000 bytes", 1),
        (f"{HOST}/endless/600", "127.0.0.1", "limit of 1000 bytes", 1),
        (f"{HOST}/packed/100000", "127.0.0.1", "limit of 1000 bytes", 1),
    ],
)
def test_refusals(monkeypatch, url, allowed, problem, requests):
    monkeypatch.setattr(fetching, "MOST_BYTES", 1000)
    with pytest.raises(BadRequestError, match=f"^part 0: the image was not fetched: .*({problem})") as refusal:
        fetch(url, allowed=allowed, seen=(seen := []))
    assert len(seen) == requests and "secret" not in str(refusal.value)


def test_bytes_count_over_a_request_and_time_over_a_whole_file(monkeypatch):
    monkeypatch.setattr(fetching, "MOST_BYTES", 1000)
    with pytest.raises(BadRequestError, match="limit of 1000 bytes"):
        fetch(f"{HOST}/bytes/600", f"{HOST}/bytes/601")
    monkeypatch.setattr(fetching, "MOST_SECONDS", 0.2)
    with pytest.raises(BadRequestError, match=r"limit of 0\.2 s"):
        fetch(f"{HOST}/endless/1")
