"""Restricting a JSON schema's objects to the properties that it declares.

JSON Schema allows any other property unless told not to, and a model then invents some.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

Schema = dict[str, Any]

_BRANCHES = ("allOf", "anyOf", "oneOf")
_ONE_OR_MORE = (*_BRANCHES, "items", "prefixItems", "additionalProperties")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ALREADY_SAYS = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_MOST_PARTS = 2**16  # of all combined schemas, since many can refer to one long chain


def closed(schema: Mapping[str, Any]) -> Schema:
    """A copy. An object that declares no property stays free, as a dictionary is meant to."""
    root: Schema = json.loads(json.dumps(schema))
    nodes, parts, partial, count = list(_subschemas(root)), {}, set[int](), 0
    for node in filter(_is_combined, nodes):
        parts[id(node)] = own = _parts(node, root)
        partial.update(map(id, own[1:]))  # closed alone, each would rule out the others' properties
        if (count := count + len(own)) > _MOST_PARTS:
            raise ValueError(f"it combines over {_MOST_PARTS} schemas")
    for node in nodes:
        if id(node) not in partial:
            _close(node, parts.get(id(node), [node]))
    return root


def _close(node: Schema, parts: list[Schema]) -> None:
    names = [name for part in parts for name in _typed(part, "properties", dict)]
    if names and not any(keyword in part for part in parts for keyword in _ALREADY_SAYS):
        names += [x for part in parts for x in _typed(part, "required", list) if isinstance(x, str)]
        own = _typed(node, "properties", dict)
        node["properties"] = {name: own.get(name, {}) for name in names}
        node["additionalProperties"] = False


def _is_combined(node: Schema) -> bool:
    others = sum(keyword in node for keyword in ("properties", "anyOf", "oneOf", "$ref"))
    return others + len(_typed(node, "allOf", list)) > 1


def _parts(node: Schema, root: Schema) -> list[Schema]:
    """The node, then all that describe the same value."""
    found, seen = [node], {id(node)}
    for part in found:
        branches = [x for keyword in _BRANCHES for x in _typed(part, keyword, list)]
        for each in (*branches, _target(_typed(part, "$ref", str), root)):
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return found


def _target(reference: str, root: Schema) -> object:
    start, *path = reference.split("/")
    target: object = root if start == "#" else None
    for name in path:
        target = target.get(name) if isinstance(target, dict) else None
    return target


def _subschemas(node: object) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        children = [x for keyword in _BY_NAME for x in _typed(node, keyword, dict).values()]
        for keyword in _ONE_OR_MORE:
            children += _typed(node, keyword, list) or [node.get(keyword)]
        for child in children:
            yield from _subschemas(child)


def _typed(node: Schema, keyword: str, kind: type) -> Any:
    """A malformed keyword counts as empty here, and llguidance reports it."""
    return value if isinstance(value := node.get(keyword), kind) else kind()
