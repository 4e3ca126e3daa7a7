"""The communicator that `init` returns: checks, staging, async operations and broken state."""

# `_run` returns a Work or the operation's result, as `async_op` says.
# mypy: disable-error-code="no-any-return"

import contextlib
import functools
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rankwise.comm._collectives import calls, checks
from rankwise.comm._collectives.calls import ALLREDUCE, Call, PeerSlice, ReduceOp
from rankwise.comm._collectives.communicator import Allocator, Communicator, Work
from rankwise.comm._collectives.control.watch import INTERRUPTED
from rankwise.comm._collectives.streams import after_queued_work, gpus_of
from rankwise.comm._collectives.subgroups import SubgroupFactory, join_subgroup
from rankwise.comm._collectives.transport import Transport
from rankwise.comm.runtime.platform import Gpu
from rankwise.comm.runtime.tensors import to_plain_memory
from rankwise.comm.runtime.threads import SerialExecutors, finalize

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_NOTHING = torch.empty(0, device="cpu")
COLLECTIVES = "collectives"


def broken_by_interrupts(method: F) -> F:
    """Makes Ctrl-C break the communicator. The caller can't know whether an interrupted call took
    place, and a wrong guess would pair its next call with the wrong call of its peers.
    """

    @functools.wraps(method)
    def guarded(self: "ManagedCommunicator", /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception:
            raise
        except BaseException as interrupt:
            self.watch.closed_reason = self.watch.closed_reason or INTERRUPTED
            self.watch.break_with(interrupt)
            raise

    return cast(F, guarded)


class ManagedCommunicator(Communicator):
    _device: torch.device | None = None  # of the tensors that `recv` makes
    _staging_warning: str | None = None  # given once, when a tensor goes through host memory

    def __init__(
        self,
        rank: int,
        world_size: int,
        backend: str,
        transport: Transport,
        subgroup: SubgroupFactory,
    ) -> None:
        super().__init__(rank, world_size)
        self.backend = backend
        self._transport = transport
        self.watch = transport.watch
        self._subgroup = subgroup
        self._splits = 0
        self._executors = SerialExecutors()
        # A user's backend gets tensors on their own device.
        self._through_host = backend != Communicator.backend
        self._pid = os.getpid()
        self._release = finalize(self, _release, transport, self._executors, self._pid)

    @broken_by_interrupts
    def allreduce(
        self,
        send_buf: Tensor,
        recv_buf: Tensor | None = None,
        op: ReduceOp = ReduceOp.SUM,
        *,
        async_op: bool = False,
    ) -> Work | None:
        dtype = checks.reduction_code(send_buf, op)
        count = send_buf.numel()
        if recv_buf is None:
            recv_buf = send_buf
        else:
            checks.check_pair(send_buf, recv_buf, count)
        return self._start(Call(ALLREDUCE, count, dtype, op), send_buf, recv_buf, async_op)

    @broken_by_interrupts
    def reducescatter(
        self,
        send_buf: Tensor,
        recv_buf: Tensor,
        op: ReduceOp = ReduceOp.SUM,
        *,
        async_op: bool = False,
    ) -> Work | None:
        dtype = checks.reduction_code(send_buf, op)
        count = checks.equal_part("send_buf", send_buf, self.world_size)
        checks.check_pair(send_buf, recv_buf, count)
        call = Call(calls.REDUCESCATTER, count, dtype, op)
        return self._start(call, send_buf, recv_buf, async_op)

    @broken_by_interrupts
    def reduce(
        self, buf: Tensor, root: int, op: ReduceOp = ReduceOp.SUM, *, async_op: bool = False
    ) -> Work | None:
        dtype = checks.reduction_code(buf, op)
        root = checks.check_rank("root", root, self.world_size)
        return self._start(Call(calls.REDUCE, buf.numel(), dtype, op, root), buf, buf, async_op)

    @broken_by_interrupts
    def allgather(
        self, send_buf: Tensor, recv_buf: Tensor, *, async_op: bool = False
    ) -> Work | None:
        dtype = checks.dtype_code(send_buf)
        checks.check_pair(send_buf, recv_buf, send_buf.numel() * self.world_size)
        call = Call(calls.ALLGATHER, send_buf.numel(), dtype)
        return self._start(call, send_buf, recv_buf, async_op)

    @broken_by_interrupts
    def broadcast(self, buf: Tensor, root: int, *, async_op: bool = False) -> Work | None:
        dtype = checks.dtype_code(buf)
        root = checks.check_rank("root", root, self.world_size)
        return self._start(Call(calls.BROADCAST, buf.numel(), dtype, 0, root), buf, buf, async_op)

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
        dtype = checks.dtype_code(send_buf)
        checks.check_pair(send_buf, recv_buf, None)
        checks.check_writable(recv_buf)
        self.check_devices(send_buf, recv_buf)
        sent = checks.part_sizes("send_buf", send_buf, send_split_sizes, self.world_size)
        expected = checks.part_sizes("recv_buf", recv_buf, recv_split_sizes, self.world_size)

        def exchange() -> None:
            sizes = self._transport.gather(calls.ALLTOALL_SIZES, sent + expected)
            call = Call(calls.ALLTOALL, checks.check_alltoall(sizes), dtype)
            slices = checks.slices(sent, expected, send_buf.element_size())
            self._collective(call, send_buf, recv_buf, slices)

        return self._run(COLLECTIVES, async_op, (send_buf, recv_buf), exchange)

    @broken_by_interrupts
    def barrier(self, *, async_op: bool = False) -> Work | None:
        return self._start(Call(calls.BARRIER), _NOTHING, _NOTHING, async_op)

    @broken_by_interrupts
    def send(self, value: Tensor, peer_rank: int, *, async_op: bool = False) -> Work | None:
        dtype = checks.dtype_code(value)
        call, peer = Call(calls.SEND, value.numel(), dtype), self._check_peer(peer_rank)
        self.check_devices(value)
        return self._run(
            f"send-{peer}",
            async_op,
            (value,),
            lambda: self._transport.send(call, self._stage(value), peer),
        )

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
        peer, shape = self._check_peer(peer_rank), tuple(shape)
        if allocator:
            tensor = allocator(shape, dtype)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
        code = checks.dtype_code(tensor)
        checks.check_writable(tensor)
        self.check_devices(tensor)
        if (tensor.shape, tensor.dtype) != (shape, dtype):
            raise ValueError(
                f"the allocator gave {tuple(tensor.shape)} of {tensor.dtype}, "
                f"not {shape} of {dtype}"
            )

        def receive() -> Tensor:
            staged = self._stage(tensor)
            self._transport.recv(Call(calls.RECV, tensor.numel(), code), staged, peer)
            self._unstage(staged, tensor)
            return tensor

        return self._run(f"recv-{peer}", async_op, (tensor,), receive)

    @broken_by_interrupts
    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        choice = [int(color is not None), operator.index(color or 0), operator.index(key)]
        choices = self.gather_numbers(calls.SPLIT, choice)
        self._splits += 1
        if color is None:
            return None
        members = [rank for rank, c in enumerate(choices) if c[:2] == choice[:2]]
        members.sort(key=lambda rank: choices[rank][2])
        name = f"split-{self._splits}-{choice[1]}"
        return join_subgroup(self._subgroup, name, members, self.watch)

    def abort(self) -> None:
        self.watch.abort()

    def destroy(self) -> None:
        try:
            self._executors.drain()
        finally:
            if os.getpid() == self._pid:
                self.leave()  # `_release` runs only once, even if it is interrupted
            self._release()

    def leave(self) -> None:
        """Ends this rank's waits, from any thread, without marking the communicator broken."""
        self.watch.end("was destroyed", None)

    def synchronize(self) -> None:
        """Waits for torch's current stream, and raises if what it computed can't be trusted."""
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()

    def confirm(self) -> None:
        """Waits until the operations so far are known to have succeeded. A no-op on the CPU."""

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def unchecked(self) -> AbstractContextManager[None]:
        """Skips comparing calls. The ranks must agree, and use only the current stream."""
        return contextlib.nullcontext()

    def for_background(self, job: Callable[[], T]) -> Callable[[], T]:
        """Wraps `job` to run on another thread, after the GPU work that is queued so far."""
        gpu = Gpu.in_use() if torch.cuda.is_initialized() else None
        return after_queued_work(job, [gpu] if gpu else [])

    def check_devices(self, *tensors: Tensor) -> None:
        """Raises for a tensor on a device that the backend doesn't serve."""

    def gather_numbers(self, kind: int, numbers: list[int]) -> list[list[int]]:
        """All-gathers a few integers. It works even if a user's backend lacks `allgather`."""
        return self._run(COLLECTIVES, False, (), self._transport.gather, kind, numbers)

    def if_agreed(
        self,
        digest: int,
        kind: int,
        send: Tensor | None = None,
        recv: Tensor | None = None,
        op: ReduceOp = ReduceOp.SUM,
        root: int = 0,
    ) -> bool:
        """Runs a collective if every rank gave this `digest`, a positive number below 2**63.

        If not, all ranks get False, nothing is written, and the communicator stays in step. Equal
        digests must imply equal calls. A rank with nothing to give passes BARRIER and no tensors.
        """
        digests = self.gather_numbers(calls.GRAPH_NODE, [digest])
        if digests.count([digest]) != self.world_size:
            return False
        if send is not None and recv is not None:
            if kind == ALLREDUCE:
                self.allreduce(send, recv, op)
            elif kind == calls.REDUCESCATTER:
                self.reducescatter(send, recv, op)
            elif kind == calls.ALLGATHER:
                self.allgather(send, recv)
            else:
                self.broadcast(recv, root)
        return True

    def allreduce_capsule(self) -> object | None:
        """Lets C code sum in place, as `native/allreduce.h` describes; None if the backend can't.

        It does not wait for operations that were started with `async_op`.
        """
        return None

    def _check_peer(self, peer_rank: int) -> int:
        peer = checks.check_rank("peer_rank", peer_rank, self.world_size)
        if peer == self.rank:
            raise ValueError(f"rank {peer} can't be its own peer")
        return peer

    def _start(self, call: Call, send: Tensor, recv: Tensor, async_op: bool) -> Work | None:
        if call.writes_on(self.rank):
            checks.check_writable(recv)
        if call.kind != calls.BARRIER:
            self.check_devices(send, recv)
        return self._run(
            COLLECTIVES, async_op, (send, recv), self._collective, call, send, recv, None
        )

    def _run(
        self,
        queue: str,
        async_op: bool,
        tensors: Sequence[Tensor],
        operation: Callable[..., Any],
        *args: Any,
    ) -> Any:
        if async_op:
            self.watch.check_open()
            operation = after_queued_work(operation, gpus_of(tensors))
            return Work(self._executors.submit(queue, self._attempt, operation, args))
        if self._executors.busy:
            self._executors.drain(queue)
        return self._attempt(operation, args)

    def _attempt(self, operation: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self.watch.check_open()
        try:
            return operation(*args)
        except NotImplementedError:
            raise  # a user's backend lacks it on every rank alike, so the ranks stay in step
        except BaseException as error:
            self.watch.closed_reason = self.watch.closed_reason or INTERRUPTED
            self.watch.break_with(error)
            raise

    def _collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        target = recv if recv is _NOTHING else self._stage(recv)
        if send is target and slices is None:
            self._transport.collective(call, send, recv, None)
            return
        source = target if send is recv else self._stage(send)
        if checks.overlaps_unsafely(call.kind, source, target, self.rank):
            source = source.detach().clone()
        self._transport.collective(call, source, target, slices)
        if call.writes_on(self.rank):
            self._unstage(target, recv)

    def _stage(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            if not self._through_host:
                return tensor.contiguous()
            if self._staging_warning is not None:
                warnings.warn(self._staging_warning, stacklevel=2)
                self._staging_warning = None
        return to_plain_memory(tensor)

    def _unstage(self, staged: Tensor, tensor: Tensor) -> None:
        if staged is not tensor:
            with torch.inference_mode():
                tensor.copy_(staged)


def _release(transport: Transport, executors: SerialExecutors, pid: int) -> None:
    if os.getpid() == pid:  # a forked child's exit must not close its parent's communicator
        transport.watch.end("was destroyed", None)
        executors.stop()
        transport.close()
