"""The `nccl` communicator: picks each operation's CUDA stream, and checks its tensors' devices.

An operation starts after all that is queued on the caller's stream. Without `async_op`, that stream
then waits for the operation, and the host doesn't. With `async_op`, only `Work.wait()` waits.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rankwise.comm._collectives.backends.nccl.transport import NcclTransport
from rankwise.comm._collectives.managed import ManagedCommunicator
from rankwise.comm._collectives.subgroups import SubgroupFactory
from rankwise.comm.runtime.platform import Gpu
from rankwise.comm.runtime.threads import finalize

T = TypeVar("T")


class NcclCommunicator(ManagedCommunicator):
    _transport: NcclTransport

    def __init__(
        self,
        rank: int,
        world_size: int,
        transport: NcclTransport,
        subgroup: SubgroupFactory,
        gpu: Gpu,
        takes_host_tensors: bool,
    ) -> None:
        super().__init__(rank, world_size, "nccl", transport, subgroup)
        self._gpu, self._device, self._takes_host_tensors = gpu, gpu.device, takes_host_tensors
        self.send_stream, self.recv_stream, self._side_stream = (
            transport.watchdog.borrow_stream() for _ in range(3)
        )
        self._own_streams = {"send": self.send_stream, "recv": self.recv_stream}
        # Finalisers run in reverse order, so this one runs before the base class's.
        self._finish = finalize(self, _finish, transport, os.getpid())

    def barrier(self, *, async_op: bool = False) -> Any:
        _refuse_capture("barrier()")
        return super().barrier(async_op=async_op)

    def destroy(self) -> None:
        try:
            self._executors.drain()
            self._finish()
        finally:
            super().destroy()

    def synchronize(self) -> None:
        self._attempt(self._transport.synchronize, ())

    def confirm(self) -> None:
        self._attempt(self._transport.finish, ())

    def is_on_host(self, tensor: Tensor) -> bool:
        return not self._gpu.holds(tensor) and tensor.is_cpu

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        transport = self._transport
        before = transport.checks_calls, transport.holds_tensors
        transport.checks_calls = transport.holds_tensors = False
        try:
            yield
        finally:
            transport.checks_calls, transport.holds_tensors = before

    def for_background(self, job: Callable[[], T]) -> Callable[[], T]:
        return self._after_now(self._side_stream, job)

    def check_devices(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if not (self._gpu.holds(tensor) or (self._takes_host_tensors and tensor.is_cpu)):
                raise ValueError(
                    f"rank {self.rank}'s nccl communicator is on cuda:{self._gpu.index}, and was "
                    f"given a tensor on {tensor.device}; move it with .to('cuda:{self._gpu.index}')"
                )

    def _run(
        self,
        queue: str,
        async_op: bool,
        tensors: Sequence[Tensor],
        operation: Callable[..., Any],
        *args: Any,
    ) -> Any:
        # All peers share one queue, so that a stream gets its calls in program order.
        queue = queue.partition("-")[0]
        stream = self._own_streams.get(queue)
        if async_op:
            _refuse_capture("async_op=True")
            job = self._after_now(stream or self._side_stream, lambda: operation(*args))
            return super()._run(queue, True, (), job)
        if stream is None:
            return super()._run(queue, False, (), operation, *args)
        self._executors.drain(queue)  # first, or the earlier calls would queue behind this wait
        current = self._gpu.stream()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                return super()._run(queue, False, (), operation, *args)
        finally:
            current.wait_stream(stream)

    def _after_now(self, stream: torch.cuda.Stream, job: Callable[[], T]) -> Callable[[], T]:
        """Wraps `job` for another thread: it runs on `stream`, after the work queued so far.

        The wrapper returns once the GPU has finished the job.
        """
        start = self._gpu.stream().record_event()

        def run() -> T:
            self._gpu.adopt_thread()
            stream.wait_event(start)
            with torch.cuda.stream(stream):
                result = job()
                self._transport.finish()
            return result

        return run

    def _stage(self, tensor: Tensor) -> Tensor:
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if is_plain and self._gpu.holds(tensor):
            return tensor
        moved = tensor.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)
        return moved.resolve_conj().resolve_neg()

    def _unstage(self, staged: Tensor, tensor: Tensor) -> None:
        if not self._gpu.holds(tensor):
            self._transport.finish()  # the copy would wait too, but would not report an abort
        super()._unstage(staged, tensor)


def _finish(transport: NcclTransport, pid: int) -> None:
    """Waits for the queued operations before closing, since the peers may need them."""
    watch = transport.watch
    if os.getpid() == pid and (watch.closed_reason is None or watch.unreported is not None):
        try:
            watch.check_open()
            transport.watchdog.await_all()
        except BaseException as error:
            watch.break_with(error)
            raise


def _refuse_capture(what: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a CUDA graph can't capture {what}, which waits on the host")
