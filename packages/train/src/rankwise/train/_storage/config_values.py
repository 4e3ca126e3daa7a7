"""Describes a `train_loop_config` in JSON's types, and compares two such descriptions.

Equal configs get equal descriptions in any process: no address, hash order or secret is in one.
"""

import argparse
import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import json
import os
import re
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy
import torch

from rankwise.comm.runtime.failures import unless_interrupted
from rankwise.train._storage.redaction import HIDDEN, digest, is_secret, redact

_CLASS = "<class>"  # the key for an object's class, beside its attributes
_DEEPEST = 32
_MOST_VALUES = 100_000  # bounds the time that a huge config takes
_MOST_ITEMS, _MOST_KEYS, _LONGEST_TEXT = 64, 1000, 300  # what is larger becomes a digest
_LONGEST_READ_TEXT = 2000
_LARGEST_READ_BYTES = 2**27
_ADDRESS = re.compile(r"( at )?\b0x[0-9a-f]{6,}|(?<![.\w])[0-9a-f]{12,}\b(?!\.)", re.IGNORECASE)
_ABSENT = object()


def describe_config(config: Any) -> Any:
    return _Describer().describe(config, ())


class _Describer:
    def __init__(self) -> None:
        self._values_left, self._is_shown = _MOST_VALUES, True

    def describe(self, value: Any, above: tuple[int, ...]) -> Any:
        self._values_left -= 1
        if id(value) not in above and len(above) <= _DEEPEST:
            with unless_interrupted():  # any method of the value may raise
                return self._by_kind(value, (*above, id(value)))
        return f"<{type(value).__name__}>"

    def _by_kind(self, value: Any, above: tuple[int, ...]) -> Any:
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() < 1000 else self._text(hex(value))
        if isinstance(value, float):
            return float(value)
        if isinstance(value, str | os.PathLike):
            return self._text(os.fsdecode(value))
        if isinstance(value, bytes | bytearray):
            return f"<{len(value)} bytes, {digest(bytes(value))}>"
        if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
            return self._array(value, above)
        if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            return f"<{getattr(value, '__qualname__', value.__name__)}>"
        if self._values_left <= 0:
            return f"<{type(value).__name__}>"
        if isinstance(value, Mapping):
            return self._mapping(value, above)
        if (attributes := _attributes(value)) is not None:
            return self._mapping({_CLASS: type(value).__name__, **attributes}, above)
        if isinstance(value, list | tuple | Set):
            return self._items(value, above)
        return self._text(_ADDRESS.sub("", repr(value)))

    def _mapping(self, mapping: Mapping[Any, Any], above: tuple[int, ...]) -> Any:
        if len(mapping) > self._values_left:
            return f"<{len(mapping)} keys>"
        is_short, described = len(mapping) <= _MOST_KEYS, {}
        with self._shown_only_if(is_short):
            keys = {_as_text(self.describe(key, above)): key for key in mapping}
            for name in sorted(keys):
                value = mapping[keys[name]]
                described[name] = HIDDEN if is_secret(name, value) else self.describe(value, above)
        return described if is_short else f"<{len(mapping)} keys, {_sum(described)}>"

    def _items(self, items: list[Any] | tuple[Any, ...] | Set[Any], above: tuple[int, ...]) -> Any:
        if len(items) > self._values_left:
            return f"<{len(items)} items>"
        with self._shown_only_if(is_short := len(items) <= _MOST_ITEMS):
            described = [self.describe(item, above) for item in items]
        if isinstance(items, Set):
            described.sort(key=_as_text)
        if not is_short:
            return f"<{len(items)} items, {_sum(described)}>"
        for index, (flag, value) in enumerate(itertools.pairwise(described.copy()), start=1):
            if isinstance(flag, str) and flag.startswith("--") and is_secret(flag, value):
                described[index] = HIDDEN  # as in ["--password", "..."]
        return described

    @contextlib.contextmanager
    def _shown_only_if(self, is_shown: bool) -> Iterator[None]:
        """Text that only goes into a digest isn't searched for secrets, which is slow."""
        earlier, self._is_shown = self._is_shown, self._is_shown and is_shown
        try:
            yield
        finally:
            self._is_shown = earlier

    def _text(self, text: str) -> str:
        if self._is_shown and len(text) <= _LONGEST_READ_TEXT:
            text = redact(text)
        if len(text) <= _LONGEST_TEXT:
            return str.__str__(text)
        return f"<{len(text)} characters, {_sum(text)}>"

    def _array(self, array: Any, above: tuple[int, ...]) -> Any:
        outline = f"{array.dtype} of shape {tuple(array.shape)}"
        with unless_interrupted():  # it may be sparse, or have no data
            if numpy.prod(array.shape) <= _MOST_ITEMS or array.dtype == object:
                return self.describe(array.tolist(), above)
            if array.nbytes <= _LARGEST_READ_BYTES:
                if isinstance(array, torch.Tensor):
                    array = array.detach().cpu().contiguous().view(torch.uint8).numpy()
                return f"<{outline}, {digest(array.tobytes())}>"
        return f"<{outline}>"


def _attributes(value: Any) -> dict[str, Any] | None:
    """The settings that an object holds, or None if its own repr says it better."""
    if dataclasses.is_dataclass(value):  # `repr=False` is how a class marks a secret
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.repr}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    is_record = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    kind: Any = type(value)
    if is_record or hasattr(kind, "model_fields") or kind.__repr__ is object.__repr__:
        own = getattr(value, "__dict__", {})
        return {name: each for name, each in own.items() if not name.startswith("_")}
    return None


def _sum(described: Any) -> str:
    return digest(json.dumps(described).encode())


def _as_text(described: Any) -> str:
    return described if isinstance(described, str) else json.dumps(described)


def differences(old: Any, new: Any, path: str = "config") -> Iterator[str]:
    """A line for each value that differs between two descriptions."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from differences(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}[{key!r}]")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, path=f"{path}[{index}]")
    elif old != new and (old == old or new == new):  # only NaN differs from itself
        yield f"{path}: {_shown(old)} -> {_shown(new)}"


def _shown(described: Any) -> str:
    text = "(absent)" if described is _ABSENT else repr(described)
    return text if len(text) <= _LONGEST_TEXT + 2 else f"{text[:_LONGEST_TEXT]}..."
