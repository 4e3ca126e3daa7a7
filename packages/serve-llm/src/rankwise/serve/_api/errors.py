"""Every failure as an error in OpenAI's format."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rankwise.comm import RankwiseError
from rankwise.serve._errors import RequestError


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(status: int, message: str, field: str | None = None) -> Response:
    return json_response(error_body(status, message, field), status)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(400, str(error), error.field)

    @app.exception_handler(RankwiseError)
    async def failed(_: Request, error: RankwiseError) -> Response:
        return error_response(500, str(error))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        response = error_response(error.status_code, str(error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        field = next((part for part in problem["loc"][1:] if isinstance(part, str)), None)
        if field is None:
            hint = "send a JSON object, with Content-Type: application/json"
            return error_response(400, f"the body can't be read ({problem['msg']}); {hint}")
        if problem["type"] == "extra_forbidden":
            return error_response(
                400, f"{problem['loc'][-1]:.80} is not supported; leave it out", field
            )
        if field == "prompt" and problem["type"] != "missing":
            return error_response(
                400, "prompt must be a string, token ids, or a list of either", field
            )
        return error_response(400, f"{field}: {problem['msg']}", field)
