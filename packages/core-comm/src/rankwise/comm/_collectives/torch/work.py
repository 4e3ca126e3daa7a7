"""What a process group's methods return."""

# torch's stubs describe what Python may call, not what its C++ calls on a subclass.
# mypy: disable-error-code="override"

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import OpType  # type: ignore[attr-defined]

from rankwise.comm._collectives.torch import callbacks
from rankwise.comm._collectives.torch.dynamo import never_traced
from rankwise.comm._collectives.torch.errors import TorchCollectiveTimeoutError
from rankwise.comm._collectives.torch.outcome import Outcome
from rankwise.comm._collectives.torch.point_to_point import RecvRequest

# By each operation's name in a profile, which is Gloo's where it has one.
_OP_TYPES = {
    "broadcast": "BROADCAST",
    "all_reduce": "ALLREDUCE",
    "sparse_all_reduce": "_ALLREDUCE_SPARSE",
    "reduce": "REDUCE",
    "all_gather": "ALLGATHER",
    "gather": "GATHER",
    "scatter": "SCATTER",
    "reduce_scatter": "REDUCE_SCATTER",
    "all_to_all": "ALLTOALL",
    "barrier": "BARRIER",
    "send": "SEND",
    "recv": "RECV",
    "recvAnySource": "RECVANYSOURCE",
}


@never_traced
class RankwiseWork(dist.Work):
    _future: callbacks.CallbackFuture | None = None
    on_interrupt: Callable[[BaseException], object] | None = None

    def __init__(self, name: str, outcome: Outcome, result: list[Any]) -> None:
        super().__init__()
        self._name, self._outcome, self._result = name, outcome, result

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            if not self._outcome.is_done:
                self._await(timeout.total_seconds() if timeout else None)
            if self._outcome.error is not None:
                raise self._outcome.error
            if self._future is not None:
                self._future.wait()
            return True
        except Exception:
            raise
        except BaseException as interrupt:
            if self.on_interrupt is not None:
                self.on_interrupt(interrupt)
            raise

    def _await(self, seconds: float | None) -> None:
        if seconds is None:
            self._start_deadline()
        if not self._outcome.wait(seconds):
            raise TorchCollectiveTimeoutError(
                f"the timeout of wait() has passed: {self._name} goes on after {seconds:g} s; "
                "find the rank that holds it up, or wait again"
            )

    def _start_deadline(self) -> None:
        if isinstance(self._outcome, RecvRequest):
            self._outcome.start_deadline()

    def is_completed(self) -> bool:
        return self._outcome.is_done if self._future is None else self._future.done()

    def is_success(self) -> bool:
        return self._outcome.error is None

    def exception(self) -> BaseException | None:
        return self._outcome.error

    def result(self) -> list[Any]:
        self.wait()
        return self._result

    def _source_rank(self) -> int:
        if not isinstance(self._outcome, RecvRequest):
            raise RuntimeError(f"only a receive has a source rank, and this is {self._name}")
        return self._outcome.source

    source_rank = _source_rank

    def _get_op_type(self) -> int:
        return int(getattr(OpType, _OP_TYPES[self._name]))

    def get_future(self) -> torch.futures.Future[Any]:
        self._start_deadline()
        # DDP's C++ calls this too, and can't read an error from a future of a Python class.
        caller = sys._getframe().f_back
        if caller is None or "get_future" not in caller.f_code.co_names:
            return self._future_for_cpp()
        if self._future is None:
            self._future = _callback_future(self._outcome, self._result)
        return self._future

    def _future_for_cpp(self) -> torch.futures.Future[Any]:
        if self._result and getattr(self._result[0], "dtype", None) is torch.float16:
            # DDP's built-in fp16 hook wants a future typed as a list of tensors, and Python can
            # make one only from a finished value.
            return torch._C.fork(list, self.result())  # type: ignore[return-value]
        return _plain_future(self._outcome, self._result)


def _callback_future(outcome: Outcome, result: list[Any]) -> callbacks.CallbackFuture:
    future = callbacks.CallbackFuture()

    def complete() -> None:
        if outcome.error is None:
            future.set_result(result)
        else:
            future.set_exception(callbacks.as_runtime_error(outcome.error))

    # On a thread, because `torch.futures.collect_all` adds callbacks that we never see.
    if not outcome.add_listener(lambda: callbacks.start_thread(complete)):
        complete()
    return future


def _plain_future(outcome: Outcome, result: list[Any]) -> torch.futures.Future[Any]:
    def value(_: object) -> list[Any]:
        if outcome.error is not None:
            raise outcome.error
        return result

    signal: torch.futures.Future[Any] = torch.futures.Future()
    if outcome.is_done and outcome.error is None:
        signal.set_result(result)
        return signal
    # Only an error raised in a continuation is seen as one by C++.
    future = signal.then(value)
    if not outcome.add_listener(lambda: signal.set_result(None)):
        signal.set_result(None)
    return future


def profiled(name: str, inputs: Sequence[Tensor], start: Callable[[], Outcome]) -> Outcome:
    """Shows the operation in the running profiler, from now until it is done."""
    autograd: Any = torch._C._autograd
    record = autograd._record_function_with_args_enter(f"rankwise:{name}", *inputs)
    try:
        outcome = start()
    except BaseException:
        autograd._record_function_with_args_exit(record)
        raise
    end = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction
    end(record, _plain_future(outcome, []))
    return outcome
