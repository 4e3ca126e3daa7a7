"""The two interfaces under a communicator. Their tensors are already checked and contiguous."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from rankwise.comm._collectives.calls import Call, PeerSlice
from rankwise.comm._collectives.control.watch import Watch


class _DataPath(Protocol):
    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None: ...

    def send(self, call: Call, tensor: Tensor, peer: int) -> None: ...

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None: ...


class CollectiveBackend(_DataPath, Protocol):
    """Moves the data. It may block for ever, and may assume that the ranks' calls agree."""

    @property
    def progress(self) -> int:
        """Changes while a long operation advances, which renews its deadline."""

    def close(self, aborted: bool) -> None: ...


class Transport(_DataPath, Protocol):
    """Moves the data, compares the ranks' calls, and ends every wait as `watch` decides."""

    @property
    def watch(self) -> Watch: ...

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        """Every rank's `numbers`. All ranks must give the same count."""

    def close(self) -> None: ...
