"""From a request's structured output to a grammar that llguidance accepts."""

import functools
import json
import re
import subprocess
import sys
from subprocess import PIPE
from typing import Any

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.threads import start_call, wait_for_futures
from rankwise.serve._errors import RequestError, reason_of
from rankwise.serve._frontend import grammar_subprocess
from rankwise.serve._frontend.closed_schema import closed
from rankwise.serve._params import StructuredOutputsParams

MAX_DEPTH = 64
MAX_GRAMMAR_BYTES = 256 * 1024
_LONGEST_SCHEMA_TEXT = 2 * MAX_GRAMMAR_BYTES  # parsing stalls every thread
_TOO_LARGE = f"it is over the limit of {MAX_GRAMMAR_BYTES} bytes"
CPU_SECONDS = 2.0
TOO_COSTLY = f"it is too deep, or takes over {CPU_SECONDS:g} s to compile; simplify it"
_WALL_SECONDS = 60.0
_LONGEST_GBNF = 32 * 1024  # it is translated in Python
_FORMS = ("json", "json_object", "regex", "choice", "grammar")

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


def check_size(schemas: object, field: str) -> None:
    """Before work that takes longer than writing them out."""
    if len(json.dumps(schemas, ensure_ascii=False, separators=(",", ":"))) > MAX_GRAMMAR_BYTES:
        raise unenforceable(_TOO_LARGE, field)


def grammar_of(structured: StructuredOutputsParams, field: str) -> str:
    """`field` names it in errors. The grammar must pass `problem_with` before an engine gets it."""
    if sum(getattr(structured, name) not in (None, False) for name in _FORMS) != 1:
        raise RequestError(f"{field} needs exactly one of {', '.join(_FORMS)}", field)
    try:
        grammar = _translate(structured, field)
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise ValueError(_TOO_LARGE)
        grammar.encode()
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise unenforceable(error, field) from None
    return grammar


def unenforceable(problem: Exception | str, field: str) -> RequestError:
    return RequestError(f"{field} can't be enforced: {reason_of(problem)}", field)


@functools.lru_cache(64)
def check_grammar(grammar: str, field: str) -> None:
    if problem := problem_with(grammar, CPU_SECONDS):
        raise unenforceable(problem, field)


def problem_with(grammar: str, cpu_seconds: float) -> str | None:
    """Compiles the grammar in a subprocess, and returns its error, if any."""
    command = [sys.executable, "-P", grammar_subprocess.__file__, str(cpu_seconds)]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        try:
            output = start_call("rankwise-grammar-check", process.communicate, grammar.encode())
            if not wait_for_futures([output], _WALL_SECONDS):
                raise RankwiseError(
                    f"compiling the output's grammar took over {_WALL_SECONDS:g} s; look for an "
                    "overloaded machine"
                )
        finally:
            process.kill()
    stdout, stderr = (each.decode(errors="replace") for each in output.result())
    if process.returncode < 0:
        return TOO_COSTLY
    if process.returncode:
        raise RankwiseError(f"the output's grammar could not be checked: {reason_of(stderr)}")
    return stdout.partition("<state>")[0] or None  # a dump of the parser follows


def _translate(structured: StructuredOutputsParams, field: str) -> str:
    if structured.regex is not None:
        return LLMatcher.grammar_from_regex(structured.regex)
    if structured.choice is not None:
        if isinstance(structured.choice, str) or not structured.choice:
            raise ValueError("choice must be a list of one or more strings")
        return llguidance.grammar_from("choice", json.dumps(list(structured.choice)))
    if structured.grammar is not None:
        return LLMatcher.grammar_from_lark(_lark(structured.grammar))
    schema = {"type": "object"} if structured.json_object else structured.json
    if isinstance(schema, str):
        if len(schema) - schema.count(" ") > _LONGEST_SCHEMA_TEXT:
            raise ValueError(_TOO_LARGE)
        schema = json.loads(schema)
    check_depth(schema, field)
    if structured.disable_additional_properties and isinstance(schema, dict):
        check_size(schema, field)
        schema = closed(schema)
    pattern = structured.whitespace_pattern
    layout: Any = {"whitespace_pattern": pattern} if pattern else _LAYOUT
    return LLMatcher.grammar_from_json_schema(json.dumps(schema, allow_nan=False), layout)


def _lark(grammar: str) -> str:
    if not re.search(r"\broot\s*::=", grammar):
        return grammar
    if len(grammar) > _LONGEST_GBNF:
        raise ValueError(f"it is over the limit of {_LONGEST_GBNF} characters of GBNF")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # it raises plain ones
        raise ValueError(reason_of(error)) from None
