"""A real server, reached from a browser, over TLS and under a root path."""

import contextlib
import http.server
import json
import os
import queue
import shutil
import socket
import ssl
import subprocess
import threading
from urllib.parse import urlencode, urlsplit

import pytest
import requests

from rankwise import comm
from testkit.certificates import openssl, self_signed
from testkit.models import tiny_checkpoint
from testkit.processes import run, started
from testkit.pushes import KEY, other_weights
from testkit.servers import RANKWISE, serving

GREEDY = {"temperature": 0, "max_tokens": 12}
PAGE = b"""<!doctype html><meta charset="utf-8"><script type="module">
const server = new URLSearchParams(location.search).get("server");
const messages = [{role: "user", content: "Hi"}];

function post(path, key, body) {
  const headers = {"Content-Type": "application/json", Authorization: `Bearer ${key}`};
  return fetch(server + path, {method: "POST", headers, body: JSON.stringify(body)});
}

async function chat() {
  const request = {messages, stream: true, temperature: 0, max_tokens: 12};
  const response = await post("/v1/chat/completions", "second", request);
  let events = "";
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) events += text;
  const chunks = [...events.matchAll(/^data: ({[^\\n]*)/gm)].map(match => JSON.parse(match[1]));
  return chunks.map(chunk => chunk.choices[0].delta.content ?? "").join("");
}

const code = async response => (await response.json()).error.code;
const calls = {
  chat: chat(),
  id: fetch(server + "/health", {headers: {"X-Request-Id": "from-page"}})
    .then(response => response.headers.get("X-Request-Id")),
  unkeyed: post("/v1/chat/completions", "wrong", {messages}).then(code),
  large: post("/v1/completions", "first", {prompt: "a".repeat(9 << 20)}).then(code),
};
const seen = {};
await Promise.all(Object.entries(calls).map(async ([name, call]) => {
  seen[name] = await call.catch(error => error.name);
}));
await fetch("/", {method: "POST", body: JSON.stringify(seen)});
</script>"""


class Site(http.server.ThreadingHTTPServer):
    """Serves the page, and takes its report."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(PAGE)

        def do_POST(self):
            report = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()
            self.server.reports.put(report)

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.origin, self.reports = f"http://127.0.0.1:{self.server_port}", queue.Queue()


@contextlib.contextmanager
def site():
    with Site() as running:
        threading.Thread(target=running.serve_forever, args=(0.05,)).start()
        try:
            yield running
        finally:
            running.shutdown()


def seen_in_chromium(site, url, profile):
    command = [
        *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={profile}",
        f"{site.origin}/?{urlencode({'server': url})}",
    ]
    with started(command, stdout=subprocess.DEVNULL, stderr=None):
        return site.reports.get(timeout=90)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_page_on_an_allowed_origin_streams_a_chat_and_another_is_blocked(tmp_path):
    with site() as allowed, site() as other:
        origins = json.dumps([f"{allowed.origin}/"])
        flags = (
            "--allowed-origins",
            origins,
            "--root-path",
            "/llm",
            "--api-key",
            "first",
            "second",
        )
        with serving(tiny_checkpoint("qwen3"), *flags) as server:
            server.client.api_key = "first"
            text = server.chat("Hi", **GREEDY).choices[0].message.content
            seen = seen_in_chromium(allowed, f"{server.url}/llm", tmp_path / "allowed")
            blocked = seen_in_chromium(other, f"{server.url}/llm", tmp_path / "other")
    assert text
    assert seen == {"chat": text, "id": "from-page", "unkeyed": 401, "large": 413}
    assert blocked == dict.fromkeys(seen, "TypeError")


@pytest.mark.heavy
def test_a_server_with_tls_streams_takes_weights_and_shuts_down(monkeypatch):
    (certificate, key), folder = self_signed("server"), tiny_checkpoint("qwen3")
    flags = ("--ssl-certfile", certificate, "--ssl-keyfile", key, "--root-path", "/llm")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
    # `serving` waits 15 s for the exit, so no idle connection may use this time.
    flags += ("--weights-key", KEY, "--shutdown-timeout", 100)
    with contextlib.ExitStack() as idle, serving(folder, *flags, api_key="key") as server:
        url = urlsplit(server.url)
        assert url.scheme == "https"
        whole = server.chat("Hi", **GREEDY)
        chunks = server.chat("Hi", **GREEDY, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == whole.choices[0].message.content
        assert server.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
        assert requests.get(f"http://{url.netloc}/health", timeout=60).status_code == 400

        with monkeypatch.context() as untrusting:
            untrusting.delenv("SSL_CERT_FILE")
            with pytest.raises(comm.RankwiseError, match="certificate"):
                comm.push_weights(other_weights(folder, 1), server.url, KEY)
        comm.push_weights(other_weights(folder, 1), f"{server.url}/llm/v1", KEY)
        assert server.chat("Hi", **GREEDY).system_fingerprint != whole.system_fingerprint

        address = (url.hostname, url.port)
        _, tcp = (idle.enter_context(socket.create_connection(address, 60)) for _ in range(2))
        trust = ssl.create_default_context()
        idle.enter_context(trust.wrap_socket(tcp, server_hostname=url.hostname))


@pytest.mark.heavy
def test_an_encrypted_key_is_refused_before_the_model_is_looked_for(tmp_path):
    (certificate, key), encrypted = self_signed("server"), tmp_path / "key.pem"
    openssl("pkey", "-in", key, "-aes256", "-passout", "pass:word", "-out", encrypted)
    flags = ("--port", "0", "--ssl-certfile", certificate, "--ssl-keyfile", encrypted)
    result = run([RANKWISE, "serve", tmp_path, *flags], input="word\n")
    assert (result.returncode, "is encrypted" in result.stderr) == (1, True), result.stderr
    assert "Traceback" not in result.stderr
