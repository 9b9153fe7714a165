"""As much of the Hugging Face hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append((self.command, path := unquote(urlsplit(self.path).path)))
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/[^/]+/?(.*))?", path)
        if not route or not (folder := self.server.root / route[1]).is_dir():
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if route[2] == "resolve":
            body = (folder / route[3]).read_bytes()
            return self.answer(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()})
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        model = {"id": route[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if route[2] == "tree" else model).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(root):
    """Serves each folder root/OWNER/MODEL. The server has its `url`, and the `requests` so far."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests, server.url = root, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def downloads(server):
    return sorted(
        path.partition(f"{COMMIT}/")[2] for verb, path in server.requests if verb == "GET" and "/resolve/" in path
    )
