"""Requests to a server, with every failure as a `CallError`."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx2
import msgspec

from rankwise.comm import SetupError
from rankwise.serve._cli.client.chunks import CallError, error_message, without_password
from rankwise.serve._errors import reason_of

CONNECT_SECONDS = 30.0


class Unreachable(CallError):
    """The server is down, rather than unwilling."""


class ServerFault(CallError):
    """A status from 500, which a proxy also gives while its server starts."""


class ListedModel(msgspec.Struct):
    id: str
    root: str | None = None


class _ModelList(msgspec.Struct):
    data: list[ListedModel]


def checked_url(url: str, flag: str) -> str:
    try:
        parsed = httpx2.URL(url)
        is_sound = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16
    except httpx2.InvalidURL:
        is_sound = False
    if not is_sound:
        raise SetupError(f"{flag} must be like http://HOST:PORT, not {without_password(url)!r}")
    return url.rstrip("/")


def request_headers(api_key: str | None, others: Mapping[str, str]) -> httpx2.Headers:
    headers = httpx2.Headers({"Content-Type": "application/json"}, encoding="utf-8")
    keyed = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    for name, value in (keyed | dict(others)).items():
        # Checked here, because the library's own error would quote the key.
        if not (name + value).isprintable() or value != value.strip():
            raise SetupError(
                f"the {name!r} header has a control character, or a space at its end; check "
                "--api-key, its variables and --header"
            )
        headers[name] = value
    return headers


@contextlib.contextmanager
def explaining_failures(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
        raise Unreachable(
            f"cannot connect to {url} ({reason_of(error)}); start the server, or check the address"
        ) from None
    except (httpx2.TimeoutException, TimeoutError):
        raise Unreachable(
            f"{url} did not answer in time; check the server, or raise --timeout"
        ) from None
    except (httpx2.SSEError, httpx2.DecodingError) as error:
        raise CallError(f"{url} sent no usable stream ({error}); check the address") from None
    except httpx2.HTTPError as error:
        raise Unreachable(
            f"lost the connection to {url} ({reason_of(error)}); see the server's log"
        ) from None


def refusal(response: httpx2.Response) -> CallError:
    """The response must have been read."""
    status = response.status_code
    hint = {
        401: " (set --api-key)",
        404: f" (at {response.url}; check the model, and the /v1)",
    }.get(status, "")
    kind = ServerFault if response.is_server_error else CallError
    return kind(f"the server answered {status}: {error_message(response.text)}{hint}")


@dataclass(frozen=True)
class RemoteServer:
    url: str  # to which `/models` is added
    headers: httpx2.Headers
    timeout: float
    verifies: bool = True

    def models(self) -> list[ListedModel]:
        with self._request("GET", "/models", None) as response:
            try:
                return msgspec.json.decode(response.read(), type=_ModelList).data
            except msgspec.DecodeError:
                raise CallError(f"{response.url} is no list of models; check the address") from None

    def first_model(self, flag: str) -> ListedModel:
        if not (models := self.models()):
            raise CallError(f"{self.url} lists no models; name one with {flag}")
        return models[0]

    @contextlib.contextmanager
    def events(self, path: str, body: Mapping[str, Any]) -> Iterator[Iterator[str]]:
        """Leaving the block hangs up, which makes the server stop generating."""
        with self._request("POST", path, json.dumps(body)) as response:
            yield (event.data for event in httpx2.EventSource(response))

    @contextlib.contextmanager
    def _request(self, method: str, path: str, body: str | None) -> Iterator[httpx2.Response]:
        limit = httpx2.Timeout(self.timeout, connect=min(self.timeout, CONNECT_SECONDS))
        with (
            explaining_failures(self.url),
            httpx2.Client(headers=self.headers, timeout=limit, verify=self.verifies) as client,
            client.stream(method, self.url + path, content=body) as response,
        ):
            if not response.is_success:
                response.read()
                raise refusal(response)
            yield response
