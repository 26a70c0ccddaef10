"""A mock of the Hugging Face Hub's download API, served on loopback from a directory."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(
    r"(?:/api/models)?/(?P<repo>[^/]+/[^/]+)(?:/(?P<action>\w+)/(?P<revision>\w+)/?(?P<file>.*))?"
)


class MockHub(ThreadingHTTPServer):
    """Serves each directory `root/owner/repo` as a repository, whose commit is a content hash."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _HubRequestHandler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.downloads = []
        self.gated_repo_tokens = {}  # The access token of each gated repository.
        self.error_status = None  # If set, the HTTP status of every response.
        self.downloads_enabled = threading.Event()  # If cleared, downloads stall halfway.
        self.downloads_enabled.set()


class _HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if hub.error_status or route is None:
            return self._send_response(hub.error_status or 404)
        repo, directory = route["repo"], hub.root / route["repo"]
        if not directory.is_dir():
            return self._send_response(401, {"X-Error-Code": "RepoNotFound"})
        paths = sorted(path for path in directory.rglob("*") if path.is_file())
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": _compute_sha1(data)}
            for name, data in files.items()
        ]
        commit = _compute_sha1(json.dumps(tree).encode())
        if route["action"] != "resolve":
            payload = tree if route["action"] == "tree" else {"id": repo, "sha": commit}
            return self._send_response(200, body=json.dumps(payload).encode())

        # As on the real Hub, a gated repository lists its file names without a token.
        if (
            repo in hub.gated_repo_tokens
            and self.headers["Authorization"] != f"Bearer {hub.gated_repo_tokens[repo]}"
        ):
            return self._send_response(401, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(route["file"])
        data = files[route["file"]]
        return self._send_response(
            200, {"X-Repo-Commit": commit, "ETag": f'"{_compute_sha1(data)}"'}, data
        )

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *args):
        pass

    def _send_response(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if "/resolve/" in self.path:
                self.server.downloads_enabled.wait()
            with suppress(ConnectionError):
                self.wfile.write(body[len(body) // 2 :])


def _compute_sha1(data):
    return hashlib.sha1(data).hexdigest()
