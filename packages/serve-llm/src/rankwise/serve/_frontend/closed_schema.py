"""Restricting a JSON schema's objects to the properties that it declares.

JSON Schema allows any other property unless told not to, and a model then invents some.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

SchemaNode = dict[str, Any]

_BRANCHES = ("allOf", "anyOf", "oneOf")
_ONE_OR_MORE = (*_BRANCHES, "items", "prefixItems", "additionalProperties")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ALREADY_SAYS = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_STEPS_PER_CHARACTER = 4  # without a limit, many schemas could each refer to one long chain


def closed(schema: Mapping[str, Any]) -> SchemaNode:
    """A copy. An object that declares no property stays free, as a dictionary is meant to."""
    text = json.dumps(schema)
    root: SchemaNode = json.loads(text)
    nodes, steps_left = list(_subschemas(root)), _STEPS_PER_CHARACTER * len(text)

    def parts_of(node: SchemaNode) -> list[SchemaNode]:
        nonlocal steps_left
        parts = _parts(node, root)
        steps_left -= sum(map(_size, parts))
        if steps_left < 0:
            raise ValueError("it combines too many schemas; simplify it")
        return parts

    # Closed alone, each part of a combination would rule out the others' properties.
    partial = {id(part) for node in filter(_is_combined, nodes) for part in parts_of(node)[1:]}
    for node in nodes:
        if id(node) not in partial:
            is_whole = not _is_combined(node) and id(_target(node, root)) not in partial
            _close(node, [node] if is_whole else parts_of(node))
    return root


def _size(node: SchemaNode) -> int:
    lists = sum(len(_typed(node, keyword, list)) for keyword in (*_BRANCHES, "required"))
    return 1 + lists + len(_typed(node, "properties", dict)) + len(_typed(node, "$ref", str)) // 8


def _close(node: SchemaNode, parts: list[SchemaNode]) -> None:
    names = [name for part in parts for name in _typed(part, "properties", dict)]
    if names and not any(keyword in part for part in parts for keyword in _ALREADY_SAYS):
        names += [x for part in parts for x in _typed(part, "required", list) if isinstance(x, str)]
        own = _typed(node, "properties", dict)
        node["properties"] = {name: own.get(name, {}) for name in names}
        node["additionalProperties"] = False


def _is_combined(node: SchemaNode) -> bool:
    others = sum(keyword in node for keyword in ("properties", "anyOf", "oneOf", "$ref"))
    return others + len(_typed(node, "allOf", list)) > 1


def _parts(node: SchemaNode, root: SchemaNode) -> list[SchemaNode]:
    """The node, then all that describe the same value."""
    found, seen = [node], {id(node)}
    for part in found:
        branches = [x for keyword in _BRANCHES for x in _typed(part, keyword, list)]
        for each in (*branches, _target(part, root)):
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return found


def _target(node: SchemaNode, root: SchemaNode) -> object:
    start, *path = _typed(node, "$ref", str).split("/")
    target: object = root if start == "#" else None
    for name in path:
        target = target.get(name) if isinstance(target, dict) else None
    return target


def _subschemas(node: object) -> Iterator[SchemaNode]:
    if isinstance(node, dict):
        yield node
        children = [x for keyword in _BY_NAME for x in _typed(node, keyword, dict).values()]
        for keyword in _ONE_OR_MORE:
            children += _typed(node, keyword, list) or [node.get(keyword)]
        for child in children:
            yield from _subschemas(child)


def _typed(node: SchemaNode, keyword: str, kind: type) -> Any:
    """A malformed keyword counts as empty here, and llguidance reports it."""
    return value if isinstance(value := node.get(keyword), kind) else kind()
