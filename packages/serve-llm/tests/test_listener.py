"""Keys, CORS, the root path and TLS, around a small app in a real HTTP server."""

import contextlib
import socket
import ssl
import threading
from pathlib import Path

import pytest
import requests
import uvicorn
from fastapi import FastAPI, Request

from rankwise.comm import SetupError
from rankwise.serve._api.connections import Connections
from rankwise.serve._api.cors import allowed_origins, with_cors
from rankwise.serve._api.errors import Busy, handle_errors
from rankwise.serve._api.middleware import MAX_BODY_BYTES, AuthAndLimits
from rankwise.serve._api.options import ListenerOptions
from rankwise.serve._api.root_path import path_prefix, with_root_path
from rankwise.serve._api.server import listen
from testkit.certificates import openssl, self_signed

PAGE = "http://localhost:3000"
KEYED = {"Authorization": "Bearer one"}
PREFLIGHT = {
    "Origin": PAGE,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-os",
}


def make_app():
    app = FastAPI()
    app.add_middleware(AuthAndLimits, api_keys=["one", "two"], weights_key="weights")
    handle_errors(app)

    @app.get("/health")
    @app.post("/push_weights")
    @app.post("/v1/path")
    @app.post("/llms")
    def path(request: Request):
        return request.scope["path"]

    @app.post("/busy")
    def busy():
        raise Busy("the queue is full")

    @app.post("/broken")
    def broken():
        raise ZeroDivisionError

    return app


@contextlib.contextmanager
def running(**fields):
    options = ListenerOptions(**fields)
    with listen("127.0.0.1", 0, options) as listener:
        app = with_cors(with_root_path(make_app(), options.root_path), options)
        protocol = Connections(64, listener.tls).protocol
        server = uvicorn.Server(uvicorn.Config(app, http=protocol, lifespan="off", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener.socket],))
        thread.start()
        try:
            yield listener.url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url():
    with running(allowed_origins=[PAGE], root_path="/llm") as url:
        yield url


def call(url, headers=KEYED, method="POST", **options):
    return requests.request(
        method, url, headers=headers, timeout=60, allow_redirects=False, **options
    )


def refusal(**fields):
    with pytest.raises(SetupError) as caught, listen("127.0.0.1", 0, ListenerOptions(**fields)):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer one"}, 200),
        ({"Authorization": "bearer two"}, 200),
        ({"X-Api-Key": "two"}, 200),
        ({"X-Api-Key": "one", "Authorization": "Bearer other"}, 200),
        ({"X-Api-Key": "other", "Authorization": "Bearer one"}, 200),
        ({}, 401),
        ({"X-Api-Key": ""}, 401),
        ({"X-Api-Key": "oné"}, 401),
        ({"X-Api-Key": "weights"}, 401),
        ({"Authorization": "Basic one"}, 401),
    ],
)
def test_any_key_will_do_in_either_header(url, headers, status):
    assert call(f"{url}/v1/path", headers).status_code == status


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_routes_and_keys_are_the_same_with_and_without_the_root_path(url, prefix):
    base = url + prefix
    assert call(f"{base}/v1/path").json() == "/v1/path"
    assert call(f"{base}/llms").json() == "/llms"
    assert call(f"{base}/v1/path", {}).status_code == 401
    assert call(f"{base}/health", {}, "GET").status_code == 200
    assert call(f"{base}/push_weights").status_code == 401
    assert call(f"{base}/push_weights", {"Authorization": "Bearer weights"}).status_code == 200
    assert call(f"{base}/openapi.json", method="GET").json()["servers"] == [{"url": "/llm"}]


def test_no_spelling_under_the_root_path_reaches_the_push_with_an_api_key(url):
    paths = ["/llm/llm/push_weights", "/llm//push_weights", "/llm/push_weights/"]
    assert [call(url + path).status_code for path in paths] == [404, 404, 401]


def test_a_root_path_is_taken_as_people_type_it():
    assert {path_prefix(each) for each in ("a/b", "/a/b", "/a/b/", "/a/%62")} == {"/a/b"}
    assert {path_prefix(each) for each in (None, "", "/")} == {""}
    for bad in ("https://host/llm", "/llm?a", "/a b", "/a\x1b", "/v1/"):
        assert "--root-path" in refusal(root_path=bad)


def test_no_origin_is_allowed_by_default():
    with running() as url:
        preflight = call(f"{url}/v1/path", PREFLIGHT, "OPTIONS")
        answer = call(f"{url}/v1/path", {"Origin": PAGE, **KEYED})
    assert not [name for name in {**preflight.headers, **answer.headers} if "access" in name]


def test_a_preflight_needs_an_allowed_origin_and_no_key(url):
    allowed = call(f"{url}/llm/v1/path", PREFLIGHT, "OPTIONS")
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    other = call(f"{url}/v1/path", PREFLIGHT | {"Origin": f"{PAGE}1"}, "OPTIONS")
    assert (other.status_code, other.headers.get("Access-Control-Allow-Origin")) == (400, None)
    assert call(f"{url}/v1/path", {"Origin": PAGE}, "OPTIONS").status_code == 401


def test_methods_headers_and_credentials_are_as_given():
    narrow = {"allowed_methods": ["post"], "allowed_headers": ["Authorization"]}
    with running(allowed_origins=[PAGE], allow_credentials=True, **narrow) as url:
        fine = PREFLIGHT | {"Access-Control-Request-Headers": "authorization"}
        asked = [fine, PREFLIGHT, fine | {"Access-Control-Request-Method": "PUT"}]
        answers = [call(f"{url}/v1/path", headers, "OPTIONS") for headers in asked]
    assert [answer.status_code for answer in answers] == [200, 400, 400]
    assert answers[0].headers["Access-Control-Allow-Credentials"] == "true"


@pytest.mark.parametrize(
    ("path", "headers", "size", "status"),
    [
        ("/v1/path", {}, 0, 401),
        ("/nowhere", KEYED, 0, 404),
        ("/v1/path", KEYED, MAX_BODY_BYTES + 1, 413),
        ("/busy", KEYED, 0, 429),
        ("/broken", KEYED, 0, 500),
    ],
)
def test_a_page_may_read_every_error(url, path, headers, size, status):
    answer = call(url + path, {"Origin": PAGE, **headers}, data=bytes(size))
    assert (answer.status_code, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE)
    assert answer.headers["Access-Control-Expose-Headers"] == "X-Request-Id, Retry-After"


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        (" HTTP://LocalHost:3000/", PAGE),
        ("https://app.example:443", "https://app.example"),
        ("http://app.example:443", "http://app.example:443"),
        ("http://[::1]:80/", "http://[::1]"),
        ("chrome-extension://abc", "chrome-extension://abc"),
        ("null", "null"),
        ("*", "*"),
    ],
)
def test_an_origin_is_spelled_as_browsers_send_it(typed, sent):
    assert allowed_origins(ListenerOptions(allowed_origins=[typed])) == [sent]


@pytest.mark.parametrize(
    "typed", ["", "localhost:3000", f"{PAGE}/app", "https://*.example", "http://a,http://b"]
)
def test_what_no_browser_sends_is_refused(typed):
    assert f"{typed!r}, which is no origin" in refusal(allowed_origins=[typed])


def test_credentials_for_every_site_get_one_warning(caplog):
    with running(allowed_origins=["*"], allow_credentials=True) as url:
        answer = call(f"{url}/v1/path", {"Origin": PAGE, **KEYED})
    assert answer.headers["Access-Control-Allow-Origin"] == PAGE
    assert caplog.text.count("lets any site use") == 1


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, (certificate, key) = tmp_path_factory.mktemp("tls"), self_signed("server")
    found = {name: str(folder / name) for name in ("encrypted", "der", "empty", "missing")}
    openssl("pkey", "-in", key, "-aes256", "-passout", "pass:word", "-out", found["encrypted"])
    openssl("x509", "-in", certificate, "-outform", "DER", "-out", found["der"])
    Path(found["empty"]).touch()
    other = self_signed("client")[1]
    return found | {"cert": certificate, "key": key, "other": other, "folder": str(folder)}


PAIR = {"certfile": "cert", "keyfile": "key"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"keyfile": "key"}, "--ssl-keyfile needs --ssl-certfile"),
        ({"keyfile": ""}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ca_certs": "cert"}, "--ssl-ca-certs needs --ssl-certfile"),
        ({"cert_reqs": 2}, "--ssl-cert-reqs needs --ssl-certfile"),
        ({"ciphers": "HIGH"}, "--ssl-ciphers needs --ssl-certfile"),
        ({"certfile": ""}, "--ssl-certfile '' can't be read"),
        ({"certfile": "cert"}, "or come with --ssl-keyfile"),
        (PAIR | {"keyfile": "missing"}, "missing' can't be read (No such file"),
        (PAIR | {"certfile": "folder"}, "can't be read (Is a directory"),
        (PAIR | {"keyfile": "other"}, "key values mismatch"),
        (PAIR | {"keyfile": "encrypted"}, "encrypted' is encrypted"),
        (PAIR | {"keyfile": "empty"}, "the private key that matches it"),
        (PAIR | {"certfile": "der"}, "der' must hold a certificate in PEM format"),
        ({"certfile": "key", "keyfile": "cert"}, "key' must hold a certificate"),
        (PAIR | {"cert_reqs": 3}, "must be 0"),
        (PAIR | {"cert_reqs": 2}, "needs --ssl-ca-certs"),
        (PAIR | {"cert_reqs": 2, "ca_certs": "key"}, "must hold certificates"),
        (PAIR | {"ciphers": "nonsense"}, "names no cipher"),
    ],
)
def test_bad_tls_options_are_refused_by_name(files, given, message):
    assert message in refusal(**{f"ssl_{name}": files.get(x, x) for name, x in given.items()})


@pytest.mark.parametrize("order", [("cert", "key"), ("key", "cert")])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_one_file_may_hold_certificate_and_key(files, tmp_path, order, encoding, newline):
    both = tmp_path / "both.pem"
    text = "\n".join(Path(files[name]).read_text() for name in order)
    both.write_text(text, encoding, newline=newline)
    with running(ssl_certfile=str(both)) as url:
        both.unlink()  # it is read once
        assert call(f"{url}/v1/path", verify=files["cert"]).json() == "/v1/path"
        redirect = call(f"{url}/v1/path/", verify=files["cert"])
    assert redirect.headers["Location"] == f"{url}/v1/path"
    assert url.startswith("https://")


@pytest.mark.parametrize(
    ("level", "admitted"),
    [(0, {None, "client", "stranger"}), (1, {None, "client"}), (2, {"client"})],
)
def test_clients_certificates_are_checked(files, level, admitted):
    tls = {"ssl_certfile": files["cert"], "ssl_keyfile": files["key"]}
    answered = set()
    with running(**tls, ssl_ca_certs=self_signed("client")[0], ssl_cert_reqs=level) as url:
        for name in (None, "client", "stranger"):
            with contextlib.suppress(requests.ConnectionError):
                call(f"{url}/v1/path", verify=files["cert"], cert=name and self_signed(name))
                answered.add(name)
    assert answered == admitted


def test_the_ciphers_are_those_given(files):
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    trust = ssl.create_default_context(cafile=files["cert"])
    trust.maximum_version = ssl.TLSVersion.TLSv1_2
    with (
        running(ssl_certfile=files["cert"], ssl_keyfile=files["key"], ssl_ciphers=cipher) as url,
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as tcp,
        trust.wrap_socket(tcp, server_hostname="127.0.0.1") as client,
    ):
        assert client.cipher()[0] == cipher
