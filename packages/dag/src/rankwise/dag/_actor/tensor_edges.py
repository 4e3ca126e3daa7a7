"""Edges whose tensors travel through a communicator, and all else through the ordinary channel."""

import io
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


class Skeleton(Message):
    """A pickled value in which each tensor is its index in `layouts`."""

    pickled: bytes
    layouts: list[TensorLayout]
    enclosed: dict[int, Tensor]  # those that the communicator is no way for


def strip(value: object) -> tuple[bytes, list[Tensor]]:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    return pickled.getvalue(), pickler.tensors


def refill(skeleton: Skeleton, tensors: list[Tensor]) -> Any:
    restored = [layout.restore(t) for layout, t in zip(skeleton.layouts, tensors, strict=True)]
    return _Unpickler(io.BytesIO(skeleton.pickled), restored).load()


class Sender:
    """The sending end of one edge."""

    def __init__(
        self, post: Callable[[Skeleton], None], communicator: ManagedCommunicator, rank: int
    ) -> None:
        self.communicator, self._post, self._rank = communicator, post, rank
        # A GPU's sends go on while the actor does, until it has the next value for this edge.
        self.runs_ahead = communicator.backend == "nccl"
        self._under_way: list[Work] = []

    def check(self, tensors: Sequence[Tensor]) -> None:
        self.communicator.check_devices(
            *(tensor for tensor in tensors if not self._encloses(tensor))
        )

    def send(self, pickled: bytes, layouts: list[TensorLayout], tensors: Sequence[Tensor]) -> None:
        while self._under_way:
            self._under_way.pop(0).wait()
        enclosed = {i: tensor for i, tensor in enumerate(tensors) if self._encloses(tensor)}
        self._post(Skeleton(pickled, layouts, enclosed))
        for index, tensor in enumerate(tensors):
            if index not in enclosed and (
                work := self.communicator.send(tensor, self._rank, async_op=self.runs_ahead)
            ):
                self._under_way.append(work)

    def _encloses(self, tensor: Tensor) -> bool:
        return self.runs_ahead and self.communicator.is_on_host(tensor)


def receive(skeleton: Skeleton, communicator: ManagedCommunicator, rank: int) -> list[Tensor]:
    tensors = [
        skeleton.enclosed[index]
        if index in skeleton.enclosed
        else cast(Tensor, communicator.recv(layout.shape, DTYPES[layout.dtype], rank))
        for index, layout in enumerate(skeleton.layouts)
    ]
    if len(tensors) > len(skeleton.enclosed):
        communicator.confirm()
    return tensors


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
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


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]
