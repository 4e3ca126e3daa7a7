"""Which pages may call the server from a browser."""

import re

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from rankwise.comm import SetupError
from rankwise.serve._api.options import ListenerOptions
from rankwise.serve._log import logger

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def allowed_origins(options: ListenerOptions) -> list[str]:
    """Spelled as browsers send them, since they are compared as text."""
    return [_canonical(origin) for origin in options.allowed_origins]


def _canonical(origin: str) -> str:
    text = origin.strip().lower()
    if text in ("*", "null"):
        return text
    if not (match := _ORIGIN.fullmatch(text)):
        raise SetupError(
            f"--allowed-origins has {origin!r:.200}, which is no origin; give a scheme, a host in "
            'ASCII and perhaps a port, as in "http://localhost:3000", or "*" alone for all'
        )
    scheme, host, port = match.groups()
    suffix = "" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}"
    return f"{scheme}://{host}{suffix}"


def with_cors(app: ASGIApp, options: ListenerOptions) -> ASGIApp:
    """Goes around the whole app, so that a preflight needs no key and a page can read a 500."""
    if not (origins := allowed_origins(options)):
        return app
    if "*" in origins and options.allow_credentials:
        logger.warning(
            '--allow-credentials with the origin "*" lets any site use its visitors\' cookies and '
            "certificates here; list the origins, or leave it out, since an API key doesn't need it"
        )
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=[method.upper() for method in options.allowed_methods],
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
        expose_headers=["X-Request-Id", "Retry-After"],
    )
