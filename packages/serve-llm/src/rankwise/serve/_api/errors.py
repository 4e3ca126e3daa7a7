"""Every failure as an error in the format of its route: Anthropic's, or else OpenAI's."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rankwise.comm import ClosedError, RankwiseError
from rankwise.serve._api.fields import REFUSED
from rankwise.serve._api.request_log import HUNG_UP, record_of
from rankwise.serve._errors import RequestError

ANTHROPIC_PATH = "/v1/messages"

# The fields that take one of several shapes.
_SHAPES: dict[str | int, str] = {
    "prompt": "a string, token ids, or a list of either",
    "stop": "a string or a list of strings",
    "arguments": "JSON text",
    **dict.fromkeys(["content", "system", "output"], "a string or a list of parts"),
    **dict.fromkeys(["json", "guided_json"], "a schema, as an object or a string"),
    "input": "a string or a list of items",
    "tool_choice": "none, auto, required or an object that names a function",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class UnknownModel(RequestError):
    pass


class Busy(HTTPException):
    def __init__(self, limit: str) -> None:
        super().__init__(429, f"{limit}; try again soon", {"Retry-After": "1"})


class ApiError(NamedTuple):
    status: int
    message: str
    field: str | None = None  # the one at fault

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": self.message, "type": kind, "param": self.field, "code": self.status}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def note_in(self, scope: Scope) -> None:
        """A client's error may quote its prompt, so the log gets only the field."""
        record = record_of(scope)
        record.status = self.status
        if self.status >= 500:
            record.details["cause"] = self.message
        elif self.field is not None:
            record.details["field"] = self.field


class _ErrorResponse(Response):
    def __init__(self, error: ApiError, headers: Mapping[str, str] | None) -> None:
        super().__init__(status_code=error.status)
        self._error, self._extra_headers = error, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, is_anthropic = self._error, scope["path"].startswith(ANTHROPIC_PATH)
        error.note_in(scope)
        response = json_response(
            error.for_anthropic() if is_anthropic else error.for_openai(), error.status
        )
        response.headers.update(self._extra_headers or {})
        await response(scope, receive, send)


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(
    status: int, message: str, field: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return _ErrorResponse(ApiError(status, message, field), headers)


def describe(error: Exception) -> ApiError:
    if isinstance(error, RequestError):
        return ApiError(404 if isinstance(error, UnknownModel) else 400, str(error), error.field)
    if isinstance(error, RankwiseError):
        return ApiError(503 if isinstance(error, ClosedError) else 500, str(error))
    if isinstance(error, ClientDisconnect):
        return ApiError(HUNG_UP, "the client hung up")
    return ApiError(500, f"{type(error).__name__}: {error}")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(ClientDisconnect)
    @app.exception_handler(RankwiseError)
    async def failed(_: Request, error: Exception) -> Response:
        return error_response(*describe(error))

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        """Starlette sends this from outside the middleware that adds the id."""
        headers = {"x-request-id": record_of(request.scope).id}
        return error_response(*describe(error), headers=headers)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = str(error.detail)
        if error.status_code in (404, 405):
            asked = f"{request.method} {request.scope['path']:.200}"
            message = f"there is no route {asked}; the routes are {', '.join(_routes(app))}"
        return error_response(error.status_code, message, headers=error.headers)


def _routes(app: FastAPI) -> list[str]:
    routes: list[Any] = app.routes
    return [f"{min(route.methods)} {route.path_format}" for route in routes]


def unreadable_body(reason: str) -> RequestError:
    hint = "send a JSON object, with Content-Type: application/json"
    return RequestError(f"the body can't be read ({reason:.200}); {hint}")


def invalid_field(error: ValidationError) -> RequestError:
    # A union has an error for each variant. The deepest is that of the variant that was meant.
    problems = error.errors(include_url=False, include_input=False)
    own = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(own, key=lambda each: (each["type"] == REFUSED, len(each["loc"])))
    location, shape = problem["loc"], _shape(problem["loc"])
    place = [
        x
        for before, x in zip(("", *location), location, strict=False)
        if not _is_variant(before, x)
    ]
    if problem["type"] == REFUSED:
        place.append(problem["ctx"]["name"])
    if not place or not isinstance(place[0], str):
        return unreadable_body(problem["msg"])
    field, path = f"{place[0]:.80}", f"{'.'.join(map(str, place)):.200}"
    if problem["type"] == REFUSED:
        return RequestError(f"{path} {problem['ctx']['problem']}", field)
    if shape is not None:
        path = ".".join(map(str, place[: place.index(shape) + 1]))
        return RequestError(f"{path:.200} must be {_SHAPES[shape]}", field)
    return RequestError(f"{path}: {problem['msg']}", field)


def _is_variant(before: str | int, part: str | int) -> bool:
    """Below a union's field, pydantic puts the name of a variant in the path."""
    return before in _SHAPES and isinstance(part, str) and ("[" in part or part in ("str", "int"))


def _shape(location: tuple[str | int, ...]) -> str | int | None:
    """The union field that has none of its shapes, if that is the error."""
    for index in reversed(range(len(location) - 1)):
        if _is_variant(location[index], location[index + 1]):
            is_inside = any(isinstance(part, str) for part in location[index + 2 :])
            return None if is_inside else location[index]
    return None
