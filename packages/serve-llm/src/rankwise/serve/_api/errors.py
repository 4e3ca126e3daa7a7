"""Every failure as an error in OpenAI's format."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rankwise.comm import ClosedError, RankwiseError
from rankwise.serve._errors import RequestError

# The fields that take one of several shapes.
_SHAPES: dict[str | int, str] = {
    "prompt": "a string, token ids, or a list of either",
    "stop": "a string or a list of strings",
    "content": "a string or a list of parts",
    "json": "a schema, as an object or a string",
    "tool_choice": 'none, auto, required or {"type": "function", "function": {"name": ...}}',
}


class UnknownModel(RequestError):
    pass


class Busy(HTTPException):
    def __init__(self, limit: str) -> None:
        super().__init__(429, f"{limit}; try again soon", {"Retry-After": "1"})


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(status: int, message: str, field: str | None = None) -> Response:
    return json_response(error_body(status, message, field), status)


def describe(error: Exception) -> tuple[int, str, str | None]:
    """The status, the message and the field at fault."""
    if isinstance(error, RequestError):
        return 404 if isinstance(error, UnknownModel) else 400, str(error), error.field
    if isinstance(error, RankwiseError):
        return 503 if isinstance(error, ClosedError) else 500, str(error), None
    return 500, f"{type(error).__name__}: {error}", None


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(ClientDisconnect)
    @app.exception_handler(RankwiseError)
    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return error_response(*describe(error))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        response = error_response(error.status_code, str(error.detail))
        response.headers.update(error.headers or {})
        return response


def unreadable_body(reason: str) -> RequestError:
    hint = "send a JSON object, with Content-Type: application/json"
    return RequestError(f"the body can't be read ({reason:.200}); {hint}")


def invalid_field(error: ValidationError) -> RequestError:
    problem = error.errors(include_url=False, include_input=False)[0]
    place = _place(problem["loc"])
    if not place or not isinstance(place[0], str):
        return unreadable_body(problem["msg"])
    field, path = f"{place[0]:.80}", f"{'.'.join(map(str, place)):.200}"
    if problem["type"] == "extra_forbidden":
        return RequestError(f"{path} is not supported; leave it out", field)
    if place[-1] in _SHAPES and problem["type"] != "missing":
        return RequestError(f"{path} must be {_SHAPES[place[-1]]}", field)
    return RequestError(f"{path}: {problem['msg']}", field)


def _place(location: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """Cuts the path at a union field, below which pydantic reports only the first variant."""
    ends = [index + 1 for index, part in enumerate(location) if part in _SHAPES]
    return location[: min(ends, default=None)]
