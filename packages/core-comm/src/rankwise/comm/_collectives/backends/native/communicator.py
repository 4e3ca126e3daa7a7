"""The communicator of the native backends. A call on plain, contiguous CPU tensors is checked in C.

Any other call, and every invalid one, goes on to the general path, which gives the errors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.comm._collectives.backends.native.transport import ALLTOALL_DIGEST, NativeTransport
from rankwise.comm._collectives.calls import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    RECV,
    REDUCE,
    REDUCESCATTER,
    SEND,
    ReduceOp,
)
from rankwise.comm._collectives.communicator import Allocator, Work
from rankwise.comm._collectives.managed import (
    COLLECTIVES,
    ManagedCommunicator,
    broken_by_interrupts,
)


class NativeCommunicator(ManagedCommunicator):
    _transport: NativeTransport

    @broken_by_interrupts
    def allreduce(
        self,
        send_buf: Tensor,
        recv_buf: Tensor | None = None,
        op: ReduceOp = ReduceOp.SUM,
        *,
        async_op: bool = False,
    ) -> Work | None:
        recv = send_buf if recv_buf is None else recv_buf
        if async_op or not self._natively(ALLREDUCE, send_buf, recv, op):
            return super().allreduce(send_buf, recv_buf, op, async_op=async_op)
        return None

    @broken_by_interrupts
    def reducescatter(
        self,
        send_buf: Tensor,
        recv_buf: Tensor,
        op: ReduceOp = ReduceOp.SUM,
        *,
        async_op: bool = False,
    ) -> Work | None:
        if async_op or not self._natively(REDUCESCATTER, send_buf, recv_buf, op):
            return super().reducescatter(send_buf, recv_buf, op, async_op=async_op)
        return None

    @broken_by_interrupts
    def reduce(
        self, buf: Tensor, root: int, op: ReduceOp = ReduceOp.SUM, *, async_op: bool = False
    ) -> Work | None:
        if async_op or not self._natively(REDUCE, buf, buf, op, root):
            return super().reduce(buf, root, op, async_op=async_op)
        return None

    @broken_by_interrupts
    def allgather(
        self, send_buf: Tensor, recv_buf: Tensor, *, async_op: bool = False
    ) -> Work | None:
        if async_op or not self._natively(ALLGATHER, send_buf, recv_buf):
            return super().allgather(send_buf, recv_buf, async_op=async_op)
        return None

    @broken_by_interrupts
    def broadcast(self, buf: Tensor, root: int, *, async_op: bool = False) -> Work | None:
        if async_op or not self._natively(BROADCAST, buf, buf, None, root):
            return super().broadcast(buf, root, async_op=async_op)
        return None

    @broken_by_interrupts
    def alltoall(
        self,
        send_buf: Tensor,
        recv_buf: Tensor,
        send_split_sizes: Sequence[int] | None = None,
        recv_split_sizes: Sequence[int] | None = None,
        *,
        async_op: bool = False,
    ) -> Work | None:
        is_plain = not async_op and send_split_sizes is None and recv_split_sizes is None
        if is_plain and self._natively(ALLTOALL, send_buf, recv_buf, None, 0, ALLTOALL_DIGEST):
            return None
        return super().alltoall(
            send_buf, recv_buf, send_split_sizes, recv_split_sizes, async_op=async_op
        )

    @broken_by_interrupts
    def barrier(self, *, async_op: bool = False) -> Work | None:
        if async_op or not self._natively(BARRIER, None, None):
            return super().barrier(async_op=async_op)
        return None

    @broken_by_interrupts
    def send(self, value: Tensor, peer_rank: int, *, async_op: bool = False) -> Work | None:
        if async_op or not self._message(SEND, value, peer_rank):
            return super().send(value, peer_rank, async_op=async_op)
        return None

    @broken_by_interrupts
    def recv(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        peer_rank: int,
        allocator: Allocator | None = None,
        *,
        async_op: bool = False,
    ) -> Tensor | Work:
        shape = tuple(shape)
        tensor = allocator(shape, dtype) if allocator else torch.empty(shape, dtype=dtype)
        is_plain = type(tensor) is Tensor and tensor.dtype is dtype and tensor.shape == shape
        if is_plain and not async_op and self._message(RECV, tensor, peer_rank):
            return tensor
        return super().recv(shape, dtype, peer_rank, lambda *_: tensor, async_op=async_op)

    def if_agreed(
        self,
        digest: int,
        kind: int,
        send: Tensor | None = None,
        recv: Tensor | None = None,
        op: ReduceOp = ReduceOp.SUM,
        root: int = 0,
    ) -> bool:
        if done := self._natively(kind, send, recv, op, root, digest):
            return True
        if done is None:  # the peers may be in the native round, so this rank must join one
            join = self._transport.engine.collective
            done = self._run(COLLECTIVES, False, (), join, BARRIER, None, None, None, 0, digest)
            if done and kind == BARRIER:
                return True
        return super().if_agreed(digest, kind, send, recv, op, root)

    def allreduce_capsule(self) -> object:
        return self._transport.engine.allreduce_capsule()

    def _natively(
        self,
        kind: int,
        send: Tensor | None,
        recv: Tensor | None,
        op: ReduceOp | None = None,
        root: int = 0,
        digest: int = 0,
    ) -> bool | None:
        """As `NativeEngine.collective`."""
        if self._executors.busy or self.watch.closed_reason:
            return None
        try:
            return self._transport.engine.collective(kind, send, recv, op, root, digest)
        except Exception as error:  # a signal handler's, perhaps, just after the operation
            self.watch.break_with(error)
            raise

    def _message(self, kind: int, tensor: Tensor, peer: int) -> bool | None:
        if self._executors.busy or self.watch.closed_reason:
            return None
        try:
            return self._transport.engine.message(kind, tensor, peer)
        except Exception as error:
            self.watch.break_with(error)
            raise
