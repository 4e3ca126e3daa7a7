"""Reading a request's JSON, off the event loop and at a bounded cost."""

import functools
import json
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, get_type_hints

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from rankwise.serve._api.errors import invalid_field, unreadable_body
from rankwise.serve._api.fields import UnknownFields
from rankwise.serve._api.request_log import HUNG_UP
from rankwise.serve._errors import RequestError
from rankwise.serve._event_loop import until_disconnect

Schema = TypeVar("Schema", bound=BaseModel)

# The parser holds the GIL throughout, and so stalls every thread for as long as it takes.
MAX_OBJECTS = 2**18  # counting lists, strings and keys too
MAX_VALUES = 2**21  # counting numbers too


class JsonRoute(APIRoute):
    """Parses the handler's `request` argument on a thread. FastAPI would use the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        kind = get_type_hints(self.endpoint)["request"]

        async def handle(http: Request) -> Response:
            body = b"".join([piece async for piece in http.stream()])
            if not _is_json(http.headers.get("content-type", "")):
                raise unreadable_body("it is not marked as JSON")
            state = http.app.state
            unknown = UnknownFields(are_refused=state.is_strict)
            pool = state.pools.for_size(len(body))
            work = pool.run(lambda: self.endpoint(parse(body, kind, unknown)))
            try:
                return await until_disconnect(work, http.receive) or Response(status_code=HUNG_UP)
            finally:
                state.unknown_fields.report(unknown.names, self.path)

        return handle


def post(app: FastAPI, path: str) -> Callable[[Callable[..., Response]], None]:
    """Adds a route whose handler runs on a thread, so that a long text stalls no stream."""
    return functools.partial(
        app.router.add_api_route, path, methods=["POST"], route_class_override=JsonRoute
    )


def _is_json(content_type: str) -> bool:
    """A web page can send any other type to a local server without a CORS preflight."""
    kind = content_type.partition(";")[0].strip().lower()
    return kind == "application/json" or (
        kind.startswith("application/") and kind.endswith("+json")
    )


def parse(body: bytes, kind: type[Schema], unknown: UnknownFields) -> Schema:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        if len(text) > MAX_OBJECTS:
            _check_counts(text)
        return kind.model_validate(json.loads(text), context=unknown)
    except RequestError:
        raise
    except ValidationError as error:
        raise invalid_field(error) from None
    except RecursionError:
        raise unreadable_body("it is nested too deep") from None
    except ValueError as error:
        raise unreadable_body(str(error)) from None


def _check_counts(text: str) -> None:
    objects, values = count_parts(text)
    if objects > MAX_OBJECTS:
        raise RequestError(
            f"the body has over {MAX_OBJECTS} objects, lists, strings and names; send fewer "
            "fields, messages or prompts"
        )
    if values > MAX_VALUES:
        raise RequestError(f"the body has over {MAX_VALUES} values; send fewer or shorter prompts")


def count_parts(text: str) -> tuple[int, int]:
    """Counts (objects, lists, strings and keys) and commas, without parsing the JSON."""
    plain = text.encode(errors="surrogatepass").replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(plain, np.uint8)
    is_quote = characters == ord('"')
    outside = characters[~np.logical_xor.accumulate(is_quote)].tobytes()
    return outside.count(b'"') + outside.count(b"{") + outside.count(b"["), outside.count(b",")
