"""Converts users' metrics, whatever they hold, into forms that can be sent and logged."""

import dataclasses
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle
import numpy
import torch

from rankwise.comm.runtime.failures import unless_interrupted

_ATOMS = frozenset({int, float, str, bool, type(None)})
_DEEPEST = 64  # well within what pickle and JSON can nest
_ELIDED = "..."  # stands for a cycle, or for what lies too deep

_Convert = Callable[[Any], Any]


def snapshot(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy for the driver. Tensors become numbers, and what can't be pickled becomes its repr."""
    return {
        _sendable_key(k): _walk(v, _sendable, _sendable_key, (id(metrics),))
        for k, v in metrics.items()
    }


def loggable(metrics: dict[Any, Any]) -> dict[str, Any]:
    """A copy that holds only JSON's types."""
    copy: dict[str, Any] = _walk(metrics, _json_value, _json_key, ())
    return copy


def scalars(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """The numbers among loggable metrics. Slashes join the names of nested ones."""
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", value


def _walk(value: Any, convert: _Convert, convert_key: _Convert, above: tuple[int, ...]) -> Any:
    if type(value) in _ATOMS:
        return value if convert is _sendable else convert(value)
    if id(value) in above or len(above) > _DEEPEST:
        return _ELIDED
    inner = (convert, convert_key, (*above, id(value)))
    with unless_interrupted():
        if isinstance(value, Mapping):
            return {convert_key(key): _walk(item, *inner) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)([_walk(item, *inner) for item in value])
        if isinstance(value, torch.Tensor):
            return (value if value.layout is torch.strided else value.to_dense()).tolist()
        if isinstance(value, numpy.floating):
            return float(value)  # a long double's `tolist` gives itself
        if isinstance(value, numpy.ndarray | numpy.generic):
            is_numeric = value.dtype.kind in "biuf"
            return value.tolist() if is_numeric else _walk(value.tolist(), *inner)
        if convert is _json_value and isinstance(value, list | tuple):  # such as a named tuple
            return [_walk(item, *inner) for item in value]
        if convert is _json_value and dataclasses.is_dataclass(type(value)):
            names = [field.name for field in dataclasses.fields(value)]
            return {name: _walk(getattr(value, name), *inner) for name in names}
        return convert(value)
    return _text(value)


def _text(value: object) -> str:
    with unless_interrupted():
        return str.__str__(repr(value))
    return object.__repr__(value)


class _Pickled:
    """Unpickles as the value, or else as its repr, so that one value can't spoil a report."""

    def __init__(self, value: object, is_key: bool) -> None:
        self._parts = (cloudpickle.dumps(value), _text(value), is_key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self._parts


def _unpickled(pickled: bytes, text: str, is_key: bool) -> Any:
    try:
        value = pickle.loads(pickled)
        if is_key:
            hash(value)
    except BaseException:  # Ctrl-C never reaches the thread that does this
        return text
    return value


def _sendable(value: object, is_key: bool = False) -> Any:
    with unless_interrupted():
        return value if type(value) in _ATOMS else _Pickled(value, is_key)
    return _text(value)


def _sendable_key(key: object) -> Any:
    if type(key) is str:
        return key
    return _sendable(key.item() if isinstance(key, numpy.generic) else key, is_key=True)


def _json_value(value: Any) -> Any:
    kind = type(value)
    if kind in (float, str, bool, type(None)):
        return value
    if issubclass(kind, float):
        return float.__float__(value)
    if issubclass(kind, str):
        return str.__str__(value)
    if not issubclass(kind, int):
        return _text(value)
    try:
        return int(int.__repr__(value))
    except ValueError:  # Python refuses to write or read thousands of decimal digits
        return hex(value)


def _json_key(key: object) -> str:
    plain = _json_value(key)
    if plain is None or isinstance(plain, bool):
        return {None: "null", True: "true", False: "false"}[plain]
    return str(plain)
