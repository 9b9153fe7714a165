"""As much of the Hugging Face hub and of ModelScope as a download needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from huggingface_hub import constants


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.do_HEAD()
        self.server.sent_bytes += len(body)
        with contextlib.suppress(ConnectionError):  # A client may have read enough.
            self.wfile.write(body)

    def do_HEAD(self):
        url = urlsplit(self.path)
        if route := re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)/repo(/files)?", url.path):
            return self.answer_as_modelscope(route[1], dict(parse_qsl(url.query)))
        self.server.requests.append((self.command, path := unquote(url.path)))
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not route or not (self.server.root / route[1]).is_dir():
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        revision = self.server.branches.get(route[3], route[3] or "main")
        if not (folder := self.folder_of(route[1], revision)).is_dir():
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        self.server.branches[commit := hashlib.sha1(revision.encode()).hexdigest()] = revision
        if route[2] == "resolve":
            body = (folder / route[4]).read_bytes()
            return self.answer_file(body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})
        files = files_of(folder)
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        model = {"id": route[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if route[2] == "tree" else model).encode(), {})

    def answer_as_modelscope(self, model, query):
        """A download is noted in the other hub's form."""
        revision, name = query["Revision"], query.get("FilePath")
        self.server.requests.append((self.command, f"/scope/{model}" + f"/resolve/{revision}/{name}" * bool(name)))
        if not (folder := self.folder_of(model, revision)).is_dir():
            return self.answer(404, b'{"Code": 10010205001, "Message": "not found", "Success": false}', {})
        if name:
            return self.answer_file((folder / name).read_bytes(), {})
        files = [
            {"Type": "blob", "Path": name, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
            for name, data in files_of(folder).items()
        ]
        return self.answer(200, json.dumps({"Code": 200, "Data": {"Files": files}, "Success": True}).encode(), {})

    def folder_of(self, model, revision):
        return self.server.root / (model if revision in ("main", "master") else f"{model}@{revision}")

    def answer_file(self, body, headers):
        if not (self.server.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")))):
            return self.answer(200, body, headers)
        first, part = int(span[1]), body[int(span[1]) : int(span[2]) + 1]
        headers |= {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(body)}"}
        return self.answer(206 if part else 416, part, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(root, handler=Handler):
    """Serves each folder root/OWNER/MODEL, and MODEL@NAME as a branch of it.

    The server has its `url`, and the `requests` and `sent_bytes` so far.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.requests, server.url = root, [], f"http://127.0.0.1:{server.server_port}"
        server.ranges, server.sent_bytes, server.branches = True, 0, {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def use_hub(server, cache, monkeypatch):
    """Sets what HF_ENDPOINT and HF_HUB_CACHE do when the library is imported."""
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


def modelscope_variables(server, home):
    """With these, ModelScope's client talks to `server` alone, and writes only under `home`."""
    return {
        "MODELSCOPE_ENDPOINT": server.url,
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
        "MODELSCOPE_HOME": str(home),
        "MODELSCOPE_CACHE": str(home / "cache"),
    }


def downloads(server, model=""):
    return sorted(
        re.sub(".*?/resolve/[^/]+/", "", path)
        for verb, path in server.requests
        if verb == "GET" and f"{model}/resolve/" in path
    )
