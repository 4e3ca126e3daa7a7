"""The two layers under a communicator. Their tensors are checked and contiguous."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from rankwise.comm._collectives.calls import Call, Share
from rankwise.comm._collectives.control.watch import Watch


class CollectiveBackend(Protocol):
    """Moves the data. It may block for ever, and may assume that the ranks' calls agree."""

    @property
    def progress(self) -> int:
        """Changes while a long operation gets on, which renews its deadline."""

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, shares: Sequence[Share] | None
    ) -> None: ...

    def send(self, call: Call, tensor: Tensor, peer: int) -> None: ...

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None: ...

    def close(self, aborted: bool) -> None: ...


class Transport(Protocol):
    """Moves the data, compares the ranks' calls, and ends every wait as `watch` decides."""

    @property
    def watch(self) -> Watch: ...

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, shares: Sequence[Share] | None
    ) -> None: ...

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        """Every rank's `numbers`, which are equally many."""

    def send(self, call: Call, tensor: Tensor, peer: int) -> None: ...

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None: ...

    def close(self) -> None: ...
