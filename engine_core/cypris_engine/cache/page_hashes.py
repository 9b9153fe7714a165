"""The names of pages in the prefix cache. A page's hash covers all that its KV depends on."""

import hashlib

from cypris_engine.request import Request


def page_hashes(request: Request, pages: int, page_size: int) -> list[bytes]:
    """Of at least its first `pages` pages. Each is chained to the one before, and the request keeps them."""
    hashes = request.pages.hashes
    for index in range(len(hashes), pages):
        parent = hashes[-1] if hashes else _root_hash(request)
        start, end = index * page_size, (index + 1) * page_size
        content = request.tokens[start:end].tobytes() + _beyond_tokens(request, start, end)
        hashes.append(hashlib.sha256(parent + content).digest())
    return hashes


def _root_hash(request: Request) -> bytes:
    adapter = f"adapter:{request.adapter.description.digest}:" if request.adapter else ""
    return hashlib.sha256(f"{adapter}salt:{request.cache_salt}".encode()).digest()


def _beyond_tokens(request: Request, start: int, end: int) -> bytes:
    """The images that begin in a page, and all that the spans which begin there see ahead."""
    if not request.images and not request.whole_spans:
        return b""
    spans = [(first, last, request.tokens[first:last]) for first, last in request.whole_spans if start <= first < end]
    seen = max([end, *(last for _, last, _ in spans)])
    images = [use for use in request.images if start <= use.start < seen]
    return repr((spans, images)).encode() if spans or images else b""
