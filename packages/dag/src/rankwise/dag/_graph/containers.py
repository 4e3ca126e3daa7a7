"""Finding nodes inside lists, tuples and dicts, and rebuilding those around other values."""

from typing import Any

_MAX_DEPTH = 100  # of containers around a node


def find_nested(value: Any, node_type: type) -> list[Any]:
    """The nodes in `value`, in order. A constant may be nested to any depth, or contain itself."""
    nodes: list[Any] = []
    todo = [(value, 0)]
    entered: dict[int, int] = {}  # the containers being searched, with the nodes found before each
    searched, circular = set(), set()  # containers without nodes, and those that hold themselves
    while todo:
        value, level = todo.pop()
        if level < 0:  # the container's end
            if entered.pop(id(value)) == len(nodes):
                searched.add(id(value))
            elif id(value) in circular:
                raise ValueError("a node can't be in a container that contains itself")
        elif isinstance(value, node_type):
            if level > _MAX_DEPTH:
                raise ValueError(f"a node can be at most {_MAX_DEPTH} containers deep")
            nodes.append(value)
        elif id(value) in entered:
            circular.add(id(value))
        elif _is_container(value) and id(value) not in searched:
            entered[id(value)] = len(nodes)
            todo.append((value, -1))
            todo += [(item, level + 1) for item in reversed(flatten(value)[2])]
    return nodes


def _is_container(value: object) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or type(value) in (list, tuple, dict)


def flatten(container: Any) -> tuple[type, tuple[Any, ...] | None, list[Any]]:
    """The container's type, keys and items, one level deep. `unflatten` is the inverse."""
    if isinstance(container, dict):
        return dict, tuple(container), list(container.values())
    return type(container), None, list(container)


def unflatten(kind: type, keys: tuple[Any, ...] | None, items: list[Any]) -> Any:
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (list, tuple) else kind(*items)
