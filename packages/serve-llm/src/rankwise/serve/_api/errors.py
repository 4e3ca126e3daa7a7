"""Every failure as an error in OpenAI's format."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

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


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(status: int, message: str, field: str | None = None) -> Response:
    return json_response(error_body(status, message, field), status)


def describe(error: Exception) -> tuple[int, str]:
    """The status and message for a request that failed on the server's side."""
    if isinstance(error, RankwiseError):
        return 503 if isinstance(error, ClosedError) else 500, str(error)
    return 500, f"{type(error).__name__}: {error}"


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        status = 404 if isinstance(error, UnknownModel) else 400
        return error_response(status, str(error), error.field)

    @app.exception_handler(RankwiseError)
    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return error_response(*describe(error))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        response = error_response(error.status_code, str(error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        place = _place(problem["loc"][1:])
        if not place or not isinstance(place[0], str):
            hint = "send a JSON object, with Content-Type: application/json"
            return error_response(400, f"the body can't be read ({problem['msg']}); {hint}")
        field, path = f"{place[0]:.80}", f"{'.'.join(map(str, place)):.200}"
        if problem["type"] == "extra_forbidden":
            return error_response(400, f"{path} is not supported; leave it out", field)
        if place[-1] in _SHAPES and problem["type"] != "missing":
            return error_response(400, f"{path} must be {_SHAPES[place[-1]]}", field)
        return error_response(400, f"{path}: {problem['msg']}", field)


def _place(location: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """Below a field of several shapes, pydantic speaks only of the first shape."""
    ends = [index + 1 for index, part in enumerate(location) if part in _SHAPES]
    return location[: min(ends, default=None)]
