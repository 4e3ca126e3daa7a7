"""Answering under a proxy's path prefix, whether or not the proxy strips it."""

import re
from urllib.parse import quote, unquote

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from rankwise.comm import SetupError


def path_prefix(root_path: str | None) -> str:
    """Empty, or with a slash at its start and none at its end."""
    name = unquote(root_path or "").strip("/")
    if re.search(r"[?#\s]|//", name) or not name.isprintable():
        raise SetupError(f"--root-path must be a path such as /llm, not {root_path!r:.200}")
    if name == "v1":
        raise SetupError("--root-path is what comes before /v1, which it would hide; leave it out")
    return name and f"/{name}"


def with_root_path(app: FastAPI, root_path: str | None) -> ASGIApp:
    if not (prefix := path_prefix(root_path)):
        return app
    # Not the scope's `root_path`: the router would strip that again, after the key was checked.
    app.servers = [{"url": quote(prefix)}]

    async def strip_prefix(scope: Scope, receive: Receive, send: Send) -> None:
        if f"{scope['path']}/".startswith(f"{prefix}/"):
            # A slash at the end would get a redirect to a path outside the prefix.
            path = scope["path"].removeprefix(prefix).rstrip("/") or "/"
            scope = {**scope, "path": path, "raw_path": quote(path).encode()}
        await app(scope, receive, send)

    return strip_prefix
