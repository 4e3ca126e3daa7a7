"""The ProcessGroup. Its methods and their parameters have torch's names."""

# torch's stubs describe what Python may call, not what its C++ calls on a subclass.
# mypy: disable-error-code="override,assignment"

import operator
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._autograd import _profiler_enabled

from rankwise.comm._collectives.checks import REDUCTIONS
from rankwise.comm._collectives.torch import data_movement, monitored_barrier, overloads, reductions
from rankwise.comm._collectives.torch.dynamo import never_traced
from rankwise.comm._collectives.torch.errors import for_torch
from rankwise.comm._collectives.torch.executor import CollectiveExecutor, CollectiveFn
from rankwise.comm._collectives.torch.outcome import Outcome
from rankwise.comm._collectives.torch.overloads import entry
from rankwise.comm._collectives.torch.point_to_point import Mailbox
from rankwise.comm._collectives.torch.reductions import NATIVE, reduction_of
from rankwise.comm._collectives.torch.tensors import Tensors, all_sendable
from rankwise.comm._collectives.torch.work import RankwiseWork, profiled
from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.failures import check_timeout
from rankwise.comm.runtime.threads import finalize

NAME = "rankwise"

_NO_TIME = timedelta(0)  # an option's timeout is negative until it is set
_STOP_SECONDS = 1.0


@never_traced
class RankwiseProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._rank, self._size = store, rank, size
        try:
            self._executor = CollectiveExecutor(store, rank, size, timeout.total_seconds())
        except RankwiseError as error:
            raise for_torch(error) from error.__cause__
        self._mailbox = Mailbox(self._executor)
        self._name = self._description = ""
        self._collectives = 0
        # A thread that is inside torch when the interpreter ends would abort the process.
        self._stop = finalize(self, _stop, self._executor, self._mailbox)

    def _start(
        self, name: str, operation: CollectiveFn, inputs: Tensors, result: Sequence[Any], opts: Any
    ) -> RankwiseWork:
        limit, is_async = opts.timeout, opts.asyncOp
        seconds = limit.total_seconds() if limit > _NO_TIME else None
        self._collectives += 1
        if is_async or _profiler_enabled():
            return _work(
                name, lambda: self._executor.run(operation, is_async, seconds), inputs, result
            )
        return RankwiseWork(name, self._executor.run(operation, False, seconds), list(result))

    @entry(overloads.allreduce, needs_tensor=False)
    def allreduce(self, tensors: Tensors | Tensor, opts: Any) -> RankwiseWork:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        tensor, op = tensors[0] if len(tensors) == 1 else None, NATIVE.get(opts.reduceOp.op)
        # The call that most programs spend their time in goes straight to the communicator.
        if (
            type(tensor) is Tensor
            and op is not None
            and (tensor.dtype, op) in REDUCTIONS
            and not tensor.is_sparse
        ):
            return self._start(
                "all_reduce", lambda comm: comm.allreduce(tensor, None, op), tensors, tensors, opts
            )
        operation = reductions.all_reduce(tensors, reduction_of(opts))
        name = "sparse_all_reduce" if tensors[0].is_sparse else "all_reduce"
        return self._start(name, operation, tensors, tensors, opts)

    @entry()
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> RankwiseWork:
        opts = opts or c10d.AllreduceCoalescedOptions()
        operation = reductions.all_reduce_coalesced(tensors, reduction_of(opts))
        return self._start("all_reduce", operation, tensors, tensors, opts)

    @entry(overloads.reduce)
    def reduce(self, tensors: Tensors, opts: Any = None) -> RankwiseWork:
        opts = opts or c10d.ReduceOptions()
        if opts.rootTensor:
            raise ValueError(f"reduce takes one tensor, so rootTensor is 0, not {opts.rootTensor}")
        operation = reductions.reduce(tensors, reduction_of(opts), opts.rootRank, self._size)
        return self._start("reduce", operation, tensors, tensors, opts)

    @entry(overloads.reduce_scatter)
    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.ReduceScatterOptions()
        operation = reductions.reduce_scatter(
            output_tensors, input_tensors, reduction_of(opts), self._rank, self._size
        )
        return self._start("reduce_scatter", operation, output_tensors, output_tensors, opts)

    @entry()
    def reduce_scatter_single(
        self, outputTensor: Tensor, inputTensor: Tensor, opts: Any = None
    ) -> RankwiseWork:
        return self.reduce_scatter_single_coalesced([outputTensor], [inputTensor], opts)

    @entry()
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.ReduceScatterOptions()
        reduction = reduction_of(opts)
        operation = reductions.reduce_scatter_single(outputs, inputs, reduction, self._size)
        return self._start("reduce_scatter", operation, inputs, outputs, opts)

    @entry(overloads.broadcast)
    def broadcast(self, tensors: Tensors, opts: Any = None) -> RankwiseWork:
        opts = opts or c10d.BroadcastOptions()
        operation = data_movement.broadcast(tensors, opts.rootRank, opts.rootTensor, self._size)
        return self._start("broadcast", operation, tensors, tensors, opts)

    @entry(overloads.allgather)
    def allgather(
        self, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.AllgatherOptions()
        operation = data_movement.all_gather(output_tensors, input_tensors, self._rank, self._size)
        return self._start("all_gather", operation, input_tensors, _unnested(output_tensors), opts)

    @entry()
    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.AllgatherOptions()
        operation = data_movement.all_gather_coalesced(
            output_lists, input_list, self._rank, self._size
        )
        return self._start("all_gather", operation, input_list, _unnested(output_lists), opts)

    @entry()
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> RankwiseWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    @entry()
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.AllgatherOptions()
        operation = data_movement.all_gather_single(outputs, inputs, self._size)
        return self._start("all_gather", operation, inputs, outputs, opts)

    @entry(overloads.gather)
    def gather(
        self, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.GatherOptions()
        operation = data_movement.gather(
            output_tensors, input_tensors, opts.rootRank, self._rank, self._size
        )
        return self._start("gather", operation, input_tensors, _unnested(output_tensors), opts)

    @entry(overloads.scatter)
    def scatter(
        self, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.ScatterOptions()
        operation = data_movement.scatter(
            output_tensors, input_tensors, opts.rootRank, self._rank, self._size
        )
        return self._start("scatter", operation, _unnested(input_tensors), output_tensors, opts)

    @entry(overloads.all_to_all_single)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any,
    ) -> RankwiseWork:
        operation = data_movement.all_to_all_single(
            output, input, output_split_sizes, input_split_sizes, self._size
        )
        return self._start("all_to_all", operation, [input], [output], opts)

    @entry()
    def alltoall(
        self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None
    ) -> RankwiseWork:
        opts = opts or c10d.AllToAllOptions()
        operation = data_movement.all_to_all(output_tensors, input_tensors, self._size)
        return self._start("all_to_all", operation, input_tensors, output_tensors, opts)

    @entry(overloads.barrier, needs_tensor=False)
    def barrier(self, opts: Any) -> RankwiseWork:
        return self._start("barrier", lambda comm: comm.barrier(), [], [], opts)

    @entry()
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        if not isinstance(timeout, timedelta | None):
            raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
        seconds = self._executor.timeout if timeout is None else timeout.total_seconds()
        try:
            if self._rank == 0:
                monitored_barrier.monitor(self._mailbox, seconds, wait_all_ranks)
            else:
                monitored_barrier.report_to_rank_0(self._mailbox)
        except BaseException as error:
            raise self._executor.fail(error) from error.__cause__

    @entry()
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> RankwiseWork:
        (tensor,), label = all_sendable(tensors, 1), (0, operator.index(tag))
        return self._transfer("send", lambda: self._mailbox.send(tensor, dstRank, label), tensors)

    @entry()
    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> RankwiseWork:
        return self._receive("recv", tensors, operator.index(srcRank), tag)

    @entry()
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> RankwiseWork:
        return self._receive("recvAnySource", tensors, None, tag)

    def _receive(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> RankwiseWork:
        (tensor,), label = all_sendable(tensors, 1), (0, operator.index(tag))
        return self._transfer(name, lambda: self._mailbox.receive(tensor, peer, label), tensors)

    def _transfer(self, name: str, start: Callable[[], Outcome], tensors: Tensors) -> RankwiseWork:
        work = _work(name, start, tensors, tensors)
        # An interrupted `dist.recv` would go on unseen, and take the message meant for the next.
        work.on_interrupt = self._executor.fail
        return work

    def set_timeout(self, timeout: timedelta) -> None:
        check_timeout(timeout.total_seconds())
        self._executor.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self._executor.abort()

    def shutdown(self) -> None:
        try:
            self._executor.drain()
            self._mailbox.drain()
            self._stop()
        finally:
            self._executor.destroy()

    # torch 2.11 calls these by their older names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # torch keeps the rest in a C++ backend, which a Python process group doesn't have.

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    supports_coalescing = supports_splitting = supports_time_estimate = False

    def get_group_store(self) -> dist.Store:
        return self._store

    def _set_sequence_number_for_group(self) -> None:
        """There is nothing to agree on: every rank counts from zero."""

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _work(
    name: str, start: Callable[[], Outcome], inputs: Tensors, result: Sequence[Any]
) -> RankwiseWork:
    outcome = profiled(name, inputs, start) if _profiler_enabled() else start()
    work = RankwiseWork(name, outcome, list(result))
    if c10d._allow_inflight_collective_as_graph_input():
        for each in result:
            for tensor in [each] if isinstance(each, Tensor) else each:
                c10d._register_work(tensor, work)
    return work


def _unnested(lists: Sequence[Tensors]) -> Sequence[Any]:
    """As Gloo gives a result of several lists."""
    return lists[0] if len(lists) == 1 else lists


def _stop(executor: CollectiveExecutor, mailbox: Mailbox) -> None:
    mailbox.stop(_STOP_SECONDS)
    executor.stop(_STOP_SECONDS)
