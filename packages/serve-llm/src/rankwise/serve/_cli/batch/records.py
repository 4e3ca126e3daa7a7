"""The lines of OpenAI's batch format, in and out."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rankwise.serve._cli.client.chunks import error_message

MAX_LINE_CHARACTERS = 8 * 1024 * 1024  # as many as the server takes bytes in a body
_MAX_ID_CHARACTERS = 1024  # every id is kept, to find the duplicates
_PATH = re.compile(r"(/[\w.-]+)+/?", re.ASCII)


@dataclass(frozen=True)
class BatchRequest:
    line: int
    custom_id: str
    url: str
    body: bytes


@dataclass(frozen=True)
class BatchResult:
    line: int
    record: bytes  # with its newline
    problem: str | None


class _BadLine(Exception):
    def __init__(self, code: str, problem: str) -> None:
        self.code, self.problem = code, problem


def parse_lines(lines: Iterable[str]) -> Iterator[BatchRequest | BatchResult]:
    """A line that can't be sent has its result at once. A blank one has none."""
    first_use: dict[str, int] = {}
    for number, text in enumerate(lines, 1):
        if len(text) <= MAX_LINE_CHARACTERS and not text.strip():
            continue
        custom_id = None
        try:
            fields = _fields(text.removeprefix("\ufeff"))  # joined files have one BOM each
            custom_id = _custom_id(fields)
            if (first := first_use.setdefault(custom_id, number)) != number:
                problem = f"line {first} has the same custom_id; give each its own"
                raise _BadLine("duplicate_custom_id", problem)
            yield BatchRequest(number, custom_id, _url(fields), _body(fields))
        except _BadLine as bad:
            yield _result(number, custom_id, None, bad.code, bad.problem)


def _fields(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_CHARACTERS:
        raise _BadLine("line_too_long", f"it has over {MAX_LINE_CHARACTERS} characters; shorten it")
    try:
        text.encode()  # fails on the bytes that reading escaped
        fields = json.loads(text.rstrip())
    except UnicodeEncodeError:
        problem = "it is not UTF-8; save the file as UTF-8"
    except json.JSONDecodeError as error:
        problem = f"it is not JSON ({error.msg}: column {error.colno}); put one object on each line"
    except (RecursionError, ValueError):
        problem = "its JSON is nested too deep, or has a number that is too long"
    else:
        if isinstance(fields, dict):
            return fields
        problem = "it is no JSON object; put one on each line, with custom_id, url and body"
    raise _BadLine("invalid_json_line", problem)


def _custom_id(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or len(custom_id) > _MAX_ID_CHARACTERS:
        problem = f"it needs a custom_id, a string of at most {_MAX_ID_CHARACTERS} characters"
        raise _BadLine("invalid_custom_id", problem)
    return custom_id


def _url(fields: dict[str, Any]) -> str:
    if str(fields.get("method", "POST")).upper() != "POST":
        raise _BadLine("invalid_method", "method must be POST")
    url = fields.get("url")
    if not (isinstance(url, str) and len(url) < 256 and _PATH.fullmatch(url)):
        raise _BadLine("invalid_url", "url must be a path, such as /v1/chat/completions")
    return url.rstrip("/")


def _body(fields: dict[str, Any]) -> bytes:
    if not isinstance(body := fields.get("body"), dict):
        raise _BadLine("invalid_body", "body must be a JSON object")
    if body.get("stream"):
        raise _BadLine("invalid_body", "a batch can't stream; leave stream out of the body")
    try:
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise _BadLine("invalid_body", "body is nested too deep") from None
    return text.encode(errors="surrogatepass")  # the route then names the field that has one


def answered(request: BatchRequest, status: int, text: str) -> BatchResult:
    """The result for a route's answer."""
    body = json.loads(text) if text else None
    response = {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
    problem = None if status == 200 else f"{request.url} answered {status}: {error_message(text)}"
    return _result(request.line, request.custom_id, response, "request_failed", problem)


def _result(
    line: int, custom_id: str | None, response: object, code: str, problem: str | None
) -> BatchResult:
    problem = problem and f"line {line}: {problem}"
    record = {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": custom_id,
        "response": response,
        "error": problem and {"code": code, "message": problem, "line": line},
    }
    return BatchResult(line, json.dumps(record).encode() + b"\n", problem)
