"""Parting a value from its tensors, which travel through a communicator."""

import io
import pickle
from typing import Any

import cloudpickle
from torch import Tensor

from rankwise.comm._channels.codec import Layout, Message, is_dense


class Skeleton(Message):
    """A pickled value in which each tensor is its index in `layouts`."""

    pickled: bytes
    layouts: list[Layout]


def strip(value: object) -> tuple[Skeleton, list[Tensor]]:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    tensors = pickler.tensors
    return Skeleton(pickled.getvalue(), [Layout.of(tensor) for tensor in tensors]), tensors


def refill(skeleton: Skeleton, tensors: list[Tensor]) -> Any:
    restored = [layout.restore(t) for layout, t in zip(skeleton.layouts, tensors, strict=True)]
    return _Unpickler(io.BytesIO(skeleton.pickled), restored).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, item: object) -> int | None:
        if not is_dense(item):
            return None
        if id(item) not in self._indices:
            self._indices[id(item)] = len(self.tensors)
            self.tensors.append(item)
        return self._indices[id(item)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]
