"""A client that stalls, against the middleware in a real HTTP server."""

import asyncio
import contextlib
import socket
import threading

import pytest
import uvicorn
from fastapi import FastAPI, Request

from rankwise.serve._api import middleware


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SILENCE_SECONDS", 1.0)
    app = FastAPI()
    app.add_middleware(middleware.AuthAndLimits, api_keys=(), weights_key=None)

    @app.post("/")
    async def answer_slowly(body: dict, request: Request):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(request.receive(), 1.5)
        return body

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize(("body", "status"), [("{", b"408"), ("{}", b"200")])
def test_a_body_has_a_deadline_and_its_answer_has_none(port, body, status):
    head = "POST / HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\nContent-Length: 2"
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        assert client.recv(100).split()[1] == status
