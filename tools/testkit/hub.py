"""A Hugging Face hub on loopback, with one model, for the real client to download."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.sent = {}, []

    def commit(self, folder):
        """Moves `main` to this folder's files."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.main = f"{len(self.commits):040x}"
        self.commits[self.main] = {str(p.relative_to(folder)): p.read_bytes() for p in paths}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.search(r"/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        kind, revision, name = route.groups() if route else ("revision", "main", "")
        commit = self.server.main if revision == "main" else revision
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        if kind == "revision":
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": "some/model", "sha": commit, "siblings": siblings}).encode()
        elif kind == "tree":
            entries = [
                {"type": "file", "path": each, "size": len(data), "oid": _digest(data)}
                for each, data in files.items()
            ]
            body = json.dumps(entries).encode()
        elif name in files:
            body = files[name]
            self.server.sent += [name] * (self.command == "GET")
        else:
            body, headers = b"", headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(404 if "X-Error-Code" in headers else 200)
        for header in (headers | {"ETag": _digest(body), "Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def local_hub(folder, cache):
    """For this process only."""
    with Hub() as hub:
        hub.commit(folder)
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        try:
            with mock.patch.multiple(
                constants,
                ENDPOINT=url,
                HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
                HF_HUB_CACHE=str(cache),
                HF_HUB_OFFLINE=False,
            ):
                yield hub
        finally:
            hub.shutdown()
