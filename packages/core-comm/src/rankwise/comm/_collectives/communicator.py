"""The public `Communicator` interface, which every backend implements."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch import Tensor

from rankwise.comm._collectives.calls import ReduceOp

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Work:
    """An operation started with `async_op=True`. Leave its tensors alone until it is done."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def is_completed(self) -> bool:
        return self._future.done()

    def wait(self, timeout: float | None = None) -> Any:
        """Raises the operation's error, or returns what it would have: for `recv`, the tensor."""
        return self._future.result(timeout)


class Communicator:
    """Collective and point-to-point operations among `world_size` ranks.

    Get one from `spawn` or `init`. For a backend of your own, subclass this and override the
    operations that you need.
    """

    backend: str = "custom"
    send_stream: Any = None
    recv_stream: Any = None

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size

    def allreduce(
        self,
        send_buf: Tensor,
        recv_buf: Tensor | None = None,
        op: ReduceOp = ReduceOp.SUM,
        *,
        async_op: bool = False,
    ) -> Work | None:
        """Gives every rank the reduction of all `send_buf`s, in place if there is no `recv_buf`."""
        raise self._lacks("allreduce")

    def reducescatter(
        self,
        send_buf: Tensor,
        recv_buf: Tensor,
        op: ReduceOp = ReduceOp.SUM,
        *,
        async_op: bool = False,
    ) -> Work | None:
        """Cuts the reduction into `world_size` equal parts, and gives rank i the i-th."""
        raise self._lacks("reducescatter")

    def reduce(
        self, buf: Tensor, root: int, op: ReduceOp = ReduceOp.SUM, *, async_op: bool = False
    ) -> Work | None:
        """Leaves the reduction in the root's `buf`, and the others' unchanged."""
        raise self._lacks("reduce")

    def allgather(
        self, send_buf: Tensor, recv_buf: Tensor, *, async_op: bool = False
    ) -> Work | None:
        """Fills `recv_buf` with every rank's `send_buf`, in rank order."""
        raise self._lacks("allgather")

    def broadcast(self, buf: Tensor, root: int, *, async_op: bool = False) -> Work | None:
        raise self._lacks("broadcast")

    def alltoall(
        self,
        send_buf: Tensor,
        recv_buf: Tensor,
        send_split_sizes: Sequence[int] | None = None,
        recv_split_sizes: Sequence[int] | None = None,
        *,
        async_op: bool = False,
    ) -> Work | None:
        """Sends the i-th part of `send_buf` to rank i, and fills `recv_buf` in rank order.

        Split sizes count along the first dimension; without them the parts are equal.
        """
        raise self._lacks("alltoall")

    def barrier(self, *, async_op: bool = False) -> Work | None:
        raise self._lacks("barrier")

    def send(self, value: Tensor, peer_rank: int, *, async_op: bool = False) -> Work | None:
        """May wait for the matching `recv`."""
        raise self._lacks("send")

    def recv(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        peer_rank: int,
        allocator: Allocator | None = None,
        *,
        async_op: bool = False,
    ) -> Tensor | Work:
        """Receives into `allocator(shape, dtype)`, or into a new tensor."""
        raise self._lacks("recv")

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """A communicator of the ranks that gave this `color`, ordered by `key`, then by rank.

        Every rank must call it. One that gives None joins no group and gets None.
        """
        raise self._lacks("split")

    def abort(self) -> None:
        """Ends every wait on this communicator, on all ranks. Any thread may call it."""

    def destroy(self) -> None:
        """Finishes this rank's started operations and frees the communicator. Can be repeated."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abort()
        self.destroy()

    def _lacks(self, operation: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not implement {operation}()")
