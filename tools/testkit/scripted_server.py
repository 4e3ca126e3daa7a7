"""An OpenAI-compatible server on loopback, whose answers a test scripts."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "[DONE]"


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def usage(prompt, completion):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


class Refused(Exception):
    """Raised by a script before its first event, with a status and a message."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        listings = self.server.listings
        status, body = listings.pop(0) if listings else (200, {"data": [{"id": "scripted"}]})
        self._begin(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        try:
            events = self.server.script(body)
        except Refused as refused:
            self._begin(refused.args[0], "application/json")
            self.wfile.write(json.dumps({"error": {"message": refused.args[1]}}).encode())
            return
        with contextlib.suppress(ConnectionError):
            self._begin(200, "text/event-stream")
            for event in events:
                if isinstance(event, threading.Event):
                    event.wait()
                else:
                    data = event if isinstance(event, str) else json.dumps(event)
                    self.wfile.write(f"data: {data}\n\n".encode())


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextlib.contextmanager
def scripted_server(script):
    """`script(body)` gives the events. Among them, `server.stall` waits until the server ends."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.bodies, server.headers = script, [], []
        server.listings = []  # the status and body of each of the first answers to GET
        server.url, server.stall = f"http://127.0.0.1:{server.server_port}", threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.stall.set()
            server.shutdown()
