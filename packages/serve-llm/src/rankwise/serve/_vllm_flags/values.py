"""Sizes and JSON objects, as vLLM's users write them. Names have dashes and no leading ones."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rankwise.comm import SetupError

MAX_NESTING = 16
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([kmgtKMGT])|-?[0-9]{1,20}")


class FlagError(SetupError, TypeError):
    """A flag or keyword that is unknown, is malformed, or asks for what Rankwise lacks."""


def size_of(name: str, text: str) -> int:
    """4k is 4000, and 4K is 4096."""
    if not (match := _SIZE.fullmatch(text.strip().replace("_", ""))):
        raise FlagError(f"--{name} must be a size such as 4000, 4k or 4K (4096), not {text!r:.80}")
    number, unit = match.groups()
    if unit is None:
        return int(match[0])
    base: int = 1024 if unit.isupper() else 1000
    return int(Decimal(number) * base ** ("kmgt".index(unit.lower()) + 1))


def json_of(name: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FlagError(
            f"--{name} is not valid JSON ({error}); in a shell, put it in single quotes"
        ) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        level = [item for group in groups for item in group]
    if level:
        raise FlagError(f"--{name} is nested more than {MAX_NESTING} deep")
    return value


def object_of(name: str, value: object) -> dict[str, Any]:
    """From a mapping or its JSON."""
    parsed = json_of(name, value) if isinstance(value, str) else value
    if not isinstance(parsed, Mapping | None):
        raise FlagError(f'--{name} must be an object such as {{"key": 1}}, not {value!r:.80}')
    return dict(parsed or {})


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return {"True": True, "False": False}.get(text, text)
