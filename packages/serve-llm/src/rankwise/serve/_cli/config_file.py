"""Reading the YAML file of `--config`. No error quotes a value, since it may be a key."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rankwise.serve._vllm_flags.values import MAX_NESTING, FlagError, json_or_text

MAX_BYTES = 2**20
MAX_VALUES = 10_000  # counted after aliases are expanded
_TAG = "tag:yaml.org,2002:"
_TRUE = ("true", "yes", "on")


def read_config_file(path: str) -> list[tuple[str, Any, int]]:
    """Each key, its value and its line. Outside mappings a value stays text, so 0123 is 0123."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FlagError(f"it is larger than {MAX_BYTES} bytes")
        _check_nesting(data)
        root = yaml.compose(data, yaml.CSafeLoader)
        if root is None or root.tag == _TAG + "null":
            return []
        if not isinstance(root, yaml.MappingNode):
            raise FlagError("it must have lines such as `port: 8000`")
        reader = _NodeReader()
        return [(key, reader.value(node, 1, False), line) for key, node, line in _entries(root)]
    except OSError as error:
        problem = error.strerror
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"line {line} is not valid YAML: {error.problem}"
        if b"\t" in b"".join(data.splitlines()[line - 1 : line]):
            problem += "; indent with spaces, not tabs"
    except yaml.YAMLError:
        problem = "it is not text in UTF-8; save it as that"
    except FlagError as error:
        problem = str(error)
    raise FlagError(f"cannot read --config {path!r}: {problem}")


def _check_nesting(data: bytes) -> None:
    """Before libyaml composes, which it does by recursion in C."""
    depth = 0
    for count, event in enumerate(yaml.parse(data, yaml.CSafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        _check_limits(depth, count // 3)  # a value has a key, and up to two events of its own


def _check_limits(depth: int, values: int) -> None:
    if depth > MAX_NESTING:
        raise FlagError(f"it is nested more than {MAX_NESTING} deep")
    if values > MAX_VALUES:
        raise FlagError(f"it has more than {MAX_VALUES} values")


def _entries(mapping: yaml.MappingNode) -> Iterator[tuple[str, yaml.Node, int]]:
    lines: dict[str, int] = {}
    for key, node in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode) or key.tag == _TAG + "merge":
            raise FlagError(f"the key in line {line} must be a name")
        if key.value in lines:
            raise FlagError(f"lines {lines[key.value]} and {line} have the same key; keep one")
        lines[key.value] = line
        yield key.value, node, line


class _NodeReader:
    def __init__(self) -> None:
        self._count = 0

    def value(self, node: yaml.Node, depth: int, is_typed: bool) -> Any:
        self._count += 1
        _check_limits(depth, self._count)
        if not node.tag.startswith(_TAG) or node.tag.startswith(_TAG + "python"):
            raise FlagError(f"line {node.start_mark.line + 1} has a tag (!); quote the value")
        if isinstance(node, yaml.MappingNode):
            return {key: self.value(each, depth + 1, True) for key, each, _ in _entries(node)}
        if isinstance(node, yaml.SequenceNode):
            return [self.value(each, depth + 1, is_typed) for each in node.value]
        if node.tag == _TAG + "null" and (node.value or is_typed):
            return None
        if not is_typed or getattr(node, "style", None):  # a style is quotes or a block
            return node.value
        if node.tag == _TAG + "bool":
            return node.value.lower() in _TRUE
        if node.tag in (_TAG + "int", _TAG + "float"):
            return _number(node)
        return json_or_text(node.value)  # for 1e6, which is no number in YAML 1.1


def _number(node: Any) -> Any:
    try:
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, IndexError):
        raise FlagError(f"line {node.start_mark.line + 1} has no valid number") from None
