"""From a request's structured output to a grammar that llguidance accepts."""

import dataclasses
import functools
import json
import subprocess
import sys
from typing import Any

import llguidance
from llguidance import LLMatcher

from rankwise.serve._errors import RequestError, reason_of
from rankwise.serve._frontend import grammar_trial
from rankwise.serve._params import StructuredOutputsParams

MAX_DEPTH = 64
MAX_GRAMMAR_BYTES = 256 * 1024
_TRIAL_SECONDS = 60.0

# With free whitespace a model can pad for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def check_depth(value: object, field: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [
            x for each in containers for x in (each.values() if isinstance(each, dict) else each)
        ]
    raise RequestError(f"{field} is nested more than {MAX_DEPTH} deep; flatten it", field)


def grammar_of(form: StructuredOutputsParams, field: str) -> str:
    """`field` is where the user asked for it."""
    names = [each.name for each in dataclasses.fields(form)]
    if sum(getattr(form, name) not in (None, False) for name in names) != 1:
        raise RequestError(f"{field} needs exactly one of {', '.join(names)}", field)
    try:
        grammar = _translate(form, field)
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise ValueError(f"it is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        if problem := _problem_with(grammar):
            raise ValueError(problem)
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError, subprocess.TimeoutExpired) as error:
        raise RequestError(f"{field} can't be enforced: {reason_of(error)}", field) from None
    return grammar


@functools.lru_cache(64)
def _problem_with(grammar: str) -> str | None:
    command = [sys.executable, "-P", grammar_trial.__file__]
    trial = subprocess.run(
        command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_SECONDS
    )
    if trial.returncode < 0:
        return (
            f"it is too deep, or takes over {grammar_trial.CPU_SECONDS} s to compile; simplify it"
        )
    trial.check_returncode()
    return trial.stdout.decode().partition("<state>")[0] or None  # a dump of the parser follows


def _translate(form: StructuredOutputsParams, field: str) -> str:
    if form.regex is not None:
        return LLMatcher.grammar_from_regex(form.regex)
    if form.choice is not None:
        if isinstance(form.choice, str) or not form.choice:
            raise ValueError("choice must be a list of one or more strings")
        return llguidance.grammar_from("choice", json.dumps(list(form.choice)))
    schema = {"type": "object"} if form.json_object else form.json
    schema = json.loads(schema) if isinstance(schema, str) else schema
    check_depth(schema, field)
    return LLMatcher.grammar_from_json_schema(json.dumps(schema, allow_nan=False), _LAYOUT)
