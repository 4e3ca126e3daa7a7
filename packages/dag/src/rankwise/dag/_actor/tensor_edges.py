"""Edges whose tensors travel through a communicator, and the rest through a channel."""

import io
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, cast

import cloudpickle
from torch import Tensor

from rankwise.comm import Work
from rankwise.comm.runtime.channels import TensorLayout, is_dense
from rankwise.comm.runtime.collectives import ManagedCommunicator
from rankwise.comm.runtime.messages import Message
from rankwise.comm.runtime.tensors import DTYPES, check_storage


class ValueHeader(Message):
    """A pickled value in which each tensor is its index in `layouts`."""

    pickled: bytes
    layouts: list[TensorLayout]
    inline: dict[int, Tensor]  # by index: CPU tensors, which NCCL can't send, so they travel here


def split(value: object) -> tuple[bytes, list[Tensor]]:
    pickled = io.BytesIO()
    pickler = _TensorPickler(pickled)
    pickler.dump(value)
    return pickled.getvalue(), pickler.tensors


def restore(header: ValueHeader, tensors: list[Tensor]) -> Any:
    restored = [layout.restore(t) for layout, t in zip(header.layouts, tensors, strict=True)]
    return _TensorUnpickler(io.BytesIO(header.pickled), restored).load()


class TensorSender:
    """The sending end of one edge."""

    def __init__(
        self, post: Callable[[ValueHeader], None], communicator: ManagedCommunicator, rank: int
    ) -> None:
        self.communicator, self._post, self._rank = communicator, post, rank
        # NCCL sends overlap the actor's compute, until the next value is ready for this edge.
        self.is_async = communicator.backend == "nccl"
        self._in_flight: list[Work] = []

    def check(self, tensors: Sequence[Tensor]) -> None:
        self.communicator.check_devices(*itertools.filterfalse(self._is_inline, tensors))

    def send(self, pickled: bytes, layouts: list[TensorLayout], tensors: Sequence[Tensor]) -> None:
        while self._in_flight:
            self._in_flight.pop(0).wait()
        inline = {i: tensor for i, tensor in enumerate(tensors) if self._is_inline(tensor)}
        self._post(ValueHeader(pickled, layouts, inline))
        for index, tensor in enumerate(tensors):
            if index not in inline and (
                work := self.communicator.send(tensor, self._rank, async_op=self.is_async)
            ):
                self._in_flight.append(work)

    def _is_inline(self, tensor: Tensor) -> bool:
        return self.is_async and self.communicator.is_on_host(tensor)


def receive(header: ValueHeader, communicator: ManagedCommunicator, rank: int) -> list[Tensor]:
    tensors = [
        header.inline[index]
        if index in header.inline
        else cast(Tensor, communicator.recv(layout.shape, DTYPES[layout.dtype], rank))
        for index, layout in enumerate(header.layouts)
    ]
    if len(tensors) > len(header.inline):
        communicator.confirm()
    return tensors


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, item: object) -> int | None:
        if not is_dense(item):
            return None
        if id(item) not in self._indices:
            check_storage(item)
            self._indices[id(item)] = len(self.tensors)
            self.tensors.append(item)
        return self._indices[id(item)]


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]
