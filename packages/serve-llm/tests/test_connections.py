"""Clients that stall, hoard or pad, against the server's own connections, with short deadlines."""

import asyncio
import contextlib
import http.client
import json
import socket
import ssl
import threading
import time

import pytest
import uvicorn
from fastapi import FastAPI, Request, Response
from hypothesis import given
from hypothesis import strategies as st

from rankwise.serve._api import connections, middleware
from rankwise.serve._api.errors import handle_errors
from rankwise.serve._api.json_body import count_parts
from rankwise.serve._api.options import ListenerOptions
from rankwise.serve._api.tls import tls_context
from testkit.certificates import self_signed
from testkit.processes import eventually

MOST = 8
CUT = (ConnectionError, ssl.SSLEOFError)
HALF_A_HELLO = b"\x16\x03\x01\x20\x00"  # the header of a TLS record of 8 KiB
only_tls = pytest.mark.parametrize("connect", ["https"], indirect=True)
GET = b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n"
CHUNKED = b"POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def post(length, path=b"/echo"):
    return b"POST %b HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (path, length)


def make_app(waiting):
    app = FastAPI()
    app.add_middleware(
        middleware.AuthAndLimits, api_keys=(), weights_key=None, max_requests=MOST - 2
    )
    handle_errors(app)
    app.get("/health")(lambda: Response())
    app.get("/large")(lambda: Response(bytes(16 * 2**20)))

    @app.post("/echo")
    async def echo(request: Request):
        return Response(await request.body())

    @app.api_route("/slow", methods=["GET", "POST"])
    async def answer_once_released(request: Request):
        waiting.append(request)
        while waiting:
            await asyncio.sleep(0.01)

    @app.post("/wait")
    async def wait_for_hang_up(request: Request):
        await request.body()
        waiting.append(request)
        await request.receive()
        waiting.pop()

    return app


@pytest.fixture
def waiting():
    return []


@pytest.fixture(params=["http", "https"])
def connect(request, waiting, caplog):
    certificate, key = self_signed("server")
    options = ListenerOptions(ssl_certfile=certificate, ssl_keyfile=key)
    tls = tls_context(options) if request.param == "https" else None
    trust = ssl.create_default_context(cafile=certificate)
    all_open = connections.Connections(MOST, tls)

    class Server(uvicorn.Server):
        async def on_tick(self, counter):
            all_open.drop_overdue()
            return self.should_exit

    config = uvicorn.Config(
        make_app(waiting), http=all_open.protocol, lifespan="off", log_config=None
    )
    server = Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as clients:
        address = listener.getsockname()

        def connect(data=b"", shakes_hands=True):
            client = clients.enter_context(socket.create_connection(address, timeout=30))
            if tls and shakes_hands:
                client = clients.enter_context(
                    trust.wrap_socket(client, server_hostname=address[0])
                )
            client.sendall(data)
            return client

        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield connect
        clients.close()
        server.should_exit = True
        thread.join()
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def answer(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def bytes_until_closed(client):
    count = 0
    with contextlib.suppress(ConnectionResetError):
        while data := client.recv(2**20):
            count += len(data)
    return count


def trickle(client):
    """Until the server has something to say."""
    client.settimeout(0.05)
    for _ in range(600):
        with contextlib.suppress(TimeoutError):
            try:
                client.sendall(b"a")
                return client.recv(100)
            except CUT:
                return b""
    raise AssertionError("the server still listens")


def test_headers_have_a_deadline_and_an_answer_has_none(connect, waiting, monkeypatch):
    slow_answer, used = connect(post(0, b"/wait")), connect(GET)
    assert answer(used)[0] == 200
    eventually(lambda: waiting)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    silent = connect()
    assert trickle(connect(b"GET /health HTTP/1.1\r\nName: ")) == b""
    assert (bytes_until_closed(silent), bytes_until_closed(used), len(waiting)) == (0, 0, 1)
    slow_answer.close()
    eventually(lambda: not waiting)


def test_a_body_that_trickles_gets_408(connect, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SILENCE_SECONDS", 0.5)
    assert trickle(connect(post(10_000))).split()[1] == b"408"


def test_a_slow_body_that_keeps_its_pace_is_taken(connect, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SILENCE_SECONDS", 1.0)
    client, piece = connect(post(12 * 2**16)), bytes(2**16)
    for _ in range(12):
        client.sendall(piece)
        time.sleep(0.1)
    assert answer(client) == (200, piece * 12)


def test_an_answer_that_is_not_read_is_dropped(connect, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.2)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 999)
    client = connect(b"GET /large HTTP/1.1\r\nHost: h\r\n\r\n")
    client.recv(1)
    with pytest.raises(CUT):  # a closed socket answers with a reset
        eventually(lambda: not client.send(b"\r\n"))


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /health HTTP/1.1\r\nName: " + b"a" * 70_000, 431),
        (b"GET /" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n", 431),
        (b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 300 + b"\r\n", 431),
        (CHUNKED + b"1\r\na\r\n" * (connections.MAX_BODY_PIECES + 1), 413),
        (b"\x16\x03\x01", 400),
    ],
    ids=["endless header", "long path", "many headers", "tiny chunks", "TLS"],
)
def test_padding_is_refused(connect, data, status):
    found, body = answer(connect(data))
    assert (found, json.loads(body)["error"]["code"]) == (status, status)


def test_a_few_pipelined_requests_are_answered_and_a_flood_ends_them_all(connect, waiting):
    client = connect(GET * 9 + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
    with client.makefile("rb") as answers:
        assert answers.read().count(b"200 OK") == 10
    flood = connect(post(0, b"/wait"))
    eventually(lambda: waiting)
    flood.sendall(GET * 100)
    assert bytes_until_closed(flood) == 0
    eventually(lambda: not waiting)


@pytest.mark.parametrize("said", [b"", b"GET /he", GET, post(9) + b"a", GET + post(9) + b"a"])
def test_newcomers_replace_the_longest_idle_and_never_a_busy_one(
    connect, waiting, said, monkeypatch
):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 999)
    connect(post(0, b"/wait"))
    eventually(lambda: waiting)
    first, *_ = [connect(said) for _ in range(5 * MOST)]
    assert answer(connect(post(1) + b"a")) == (200, b"a")
    bytes_until_closed(first)
    assert len(waiting) == 1


def test_a_newcomer_gets_in_while_every_other_connection_is_being_answered(connect, waiting):
    posts = [connect(post(0, b"/slow")) for _ in range(MOST - 1)]
    eventually(lambda: len(waiting) == len(posts))
    other = connect(b"GET /slow HTTP/1.1\r\n\r\n")
    try:
        eventually(lambda: len(waiting) == MOST)
        assert answer(connect(post(1) + b"a")) == (200, b"a")
    finally:
        waiting.clear()
    assert bytes_until_closed(other) == 0
    assert {answer(each)[0] for each in posts} == {200}


def test_open_requests_leave_room_for_health(connect, waiting):
    busy = [connect(post(0, b"/wait")) for _ in range(MOST - 2)]
    eventually(lambda: len(waiting) == len(busy))
    for _ in range(2 * MOST):
        assert (answer(connect(post(0)))[0], answer(connect(GET))[0]) == (429, 200)
    busy[0].close()
    eventually(lambda: answer(connect(post(0)))[0] == 200)


def test_large_bodies_share_a_limit_that_small_ones_are_free_of(connect, waiting, monkeypatch):
    size = 2 * middleware.SMALL_BODY_BYTES
    monkeypatch.setattr(middleware, "MAX_BYTES_OF_LARGE_BODIES", size)
    holder = connect(post(size, b"/wait") + bytes(size))
    eventually(lambda: waiting)
    assert answer(connect(post(size) + bytes(size)))[0] == 429
    assert answer(connect(post(1000) + bytes(1000)))[0] == 200
    holder.close()
    eventually(lambda: answer(connect(post(size) + bytes(size)))[0] == 200)


def test_a_slow_reader_gets_all_of_a_large_answer(connect, monkeypatch):
    client = connect(b"GET /large HTTP/1.1\r\nHost: h\r\n\r\n")
    response = http.client.HTTPResponse(client)
    response.begin()
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0)
    assert bytes_until_closed(connect(shakes_hands=False)) == 0  # so that deadline has passed
    assert response.read() == bytes(16 * 2**20)


@only_tls
def test_a_handshake_has_the_deadline_of_the_headers(connect, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    assert trickle(connect(HALF_A_HELLO, shakes_hands=False)) == b""


@only_tls
def test_unfinished_handshakes_count_as_idle_connections(connect, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 999)
    first, *_ = [connect(HALF_A_HELLO, shakes_hands=False) for _ in range(MOST)]
    assert answer(connect(GET))[0] == 200
    assert bytes_until_closed(first) == 0


@only_tls
def test_plain_http_is_told_to_use_https(connect):
    status, body = answer(connect(GET, shakes_hands=False))
    assert (status, "use https://" in json.loads(body)["error"]["message"]) == (400, True)


@only_tls
def test_a_client_that_ends_or_breaks_tls_has_hung_up(connect, waiting):
    polite, broken = connect(post(0, b"/wait")), connect(post(0, b"/wait"))
    eventually(lambda: len(waiting) == 2)
    polite.unwrap()
    socket.socket.sendall(broken, b"not a record")
    eventually(lambda: not waiting)


texts = st.text('\\"{[,:aé', max_size=5)
values = st.recursive(
    st.none() | st.integers() | texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner)
)


def parts(value):
    if not isinstance(value, dict | list):
        return isinstance(value, str), 0
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    counts = [(1, max(len(value) - 1, 0)), *map(parts, inner)]
    return tuple(map(sum, zip(*counts, strict=True)))


@given(values, st.booleans())
def test_a_bodys_parts_are_counted_whatever_its_strings_hold(value, is_ascii):
    assert count_parts(json.dumps(value, ensure_ascii=is_ascii)) == parts(value)
