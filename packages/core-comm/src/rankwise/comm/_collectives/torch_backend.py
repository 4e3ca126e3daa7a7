"""`torch.distributed.init_process_group("rankwise")`: a ProcessGroup over a communicator."""

# torch's stubs describe what Python may call, not what its C++ calls on a subclass.
# mypy: disable-error-code="override,assignment"

import datetime
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm._collectives.calls import ReduceOp
from rankwise.comm._collectives.connect import init
from rankwise.comm._collectives.lanes import Lanes
from rankwise.comm._errors import CollectiveMismatchError
from rankwise.comm._serial import settle

NAME = "rankwise"


def register() -> None:
    dist.Backend.register_backend(NAME, RankwiseProcessGroup, devices=["cpu"])


class _Work(dist.Work):
    def __init__(self, done: Future[None], result: list[Tensor]) -> None:
        super().__init__()
        self._done, self._result = done, result

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._done.result(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._done.done()

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        done, result = self._done, self._result

        def outcome(_: object) -> list[Tensor]:
            done.result()
            return result

        # Only an error raised in a continuation is seen as one by C++ callers, such as DDP.
        signal: torch.futures.Future[None] = torch.futures.Future()
        future = signal.then(outcome)
        done.add_done_callback(lambda _: signal.set_result(None))
        return future


class RankwiseProcessGroup(dist.ProcessGroup):
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        seconds = timeout.total_seconds()
        self._comm = init("host", rank=rank, world_size=size, store=store, timeout=seconds)
        self._lanes = Lanes()
        self._name = self._description = ""
        # A thread that is inside torch when the interpreter ends would abort the process.
        self._stop_lanes = weakref.finalize(self, self._lanes.stop, 1.0)

    def _run(
        self, operation: Callable[[], object], result: list[Tensor], opts: Any, lane: str = "torch"
    ) -> _Work:
        def run() -> None:
            with torch.inference_mode():
                operation()

        if getattr(opts, "asyncOp", True):
            return _Work(self._lanes.submit(lane, run), result)
        self._lanes.drain(lane)
        run()
        done: Future[None] = Future()
        settle(done, lambda: None)
        return _Work(done, result)

    def allreduce(self, tensors: Any, opts: Any = None) -> _Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        op, scaled = _reduction(opts)
        if any(tensor.is_sparse for tensor in tensors):
            raise TypeError("the rankwise backend has no sparse all-reduce; use the gloo backend")

        def run() -> None:
            for tensor in tensors:
                self._comm.allreduce(scaled(tensor), tensor, op)

        return self._run(run, tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> _Work:
        (op, scaled), (tensor,), root = _reduction(opts), tensors, opts.rootRank

        def run() -> None:
            self._comm.reduce(total := scaled(tensor), root, op)
            if total is not tensor and self.rank() == root:
                tensor.copy_(total)

        return self._run(run, tensors, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> _Work:
        (tensor,), root = tensors, opts.rootRank if opts else 0
        return self._run(lambda: self._comm.broadcast(tensor, root), tensors, opts)

    def barrier(self, opts: Any = None) -> _Work:
        return self._run(self._comm.barrier, [], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> _Work:
        pairs = list(zip(inputs, outputs, strict=True))
        return self._run(lambda: [self._comm.allgather(*pair) for pair in pairs], outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> _Work:
        op, scaled = _reduction(opts)

        def run() -> None:
            for output, whole in zip(outputs, inputs, strict=True):
                self._comm.reducescatter(scaled(whole), output, op)

        return self._run(run, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> _Work:
        op, scaled = _reduction(opts)
        (output,), (parts,) = outputs, inputs
        return self._run(
            lambda: self._comm.reducescatter(scaled(_joined(parts)), output, op), outputs, opts
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> _Work:
        sizes = (input_sizes or None, output_sizes or None)
        return self._run(lambda: self._comm.alltoall(input, output, *sizes), [output], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> _Work:
        def run() -> None:
            sent, expected = ([tensor.numel() for tensor in side] for side in (inputs, outputs))
            received = outputs[0].new_empty(sum(expected))
            self._comm.alltoall(_joined(inputs), received, sent, expected)
            for output, part in zip(outputs, received.split(expected), strict=True):
                output.copy_(part.view(output.shape))

        return self._run(run, outputs, opts)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> _Work:
        (parts,) = outputs
        return self.alltoall(parts, inputs * self.size(), opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> _Work:
        nothing = [inputs[0].new_empty(0)] * self.size()
        to_root = [*nothing[: opts.rootRank], inputs[0], *nothing[opts.rootRank + 1 :]]
        return self.alltoall(outputs[0] if self.rank() == opts.rootRank else nothing, to_root, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> _Work:
        nothing = [outputs[0].new_empty(0)] * self.size()
        from_root = [*nothing[: opts.rootRank], outputs[0], *nothing[opts.rootRank + 1 :]]
        return self.alltoall(
            from_root, inputs[0] if self.rank() == opts.rootRank else nothing, opts
        )

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> _Work:
        def run() -> None:
            for tensor in (torch.tensor(tag), *tensors):
                self._comm.send(tensor, peer)

        return self._run(run, tensors, None, f"torch-send-{peer}")

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> _Work:
        (tensor,) = tensors

        def run() -> None:
            sent_tag = torch.tensor(0)
            self._comm.recv((), sent_tag.dtype, peer, lambda *_: sent_tag)
            if sent_tag != tag:
                self._comm.abort()
                raise CollectiveMismatchError(
                    f"rank {self.rank()} expects tag {tag}, but the next message from rank {peer} "
                    f"has tag {int(sent_tag)}; receive messages in the order that they were sent"
                )
            self._comm.recv(tensor.shape, tensor.dtype, peer, lambda *_: tensor)

        return self._run(run, tensors, None, f"torch-recv-{peer}")

    def recv_anysource(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("the rankwise backend needs to know the sender; pass src=")

    def abort(self) -> None:
        self._comm.abort()

    def shutdown(self) -> None:
        self._lanes.drain()
        self._stop_lanes()
        self._comm.destroy()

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

    supports_coalescing = supports_splitting = False

    def _get_sequence_number_for_group(self) -> int:
        return 0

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


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _reduction(opts: Any) -> tuple[ReduceOp, Callable[[Tensor], Tensor]]:
    """Our operation, and what to do to each input first."""
    theirs: Any = getattr(opts, "reduceOp", None) or dist.ReduceOp(dist.ReduceOp.SUM)
    name = theirs.op.name
    if name == "PREMUL_SUM":
        factor = theirs.__getstate__()[1]
        return ReduceOp.SUM, lambda tensor: tensor * factor
    if name not in ReduceOp.__members__:
        raise ValueError(f"the rankwise backend has no {name}; use the gloo backend for it")
    return ReduceOp[name], lambda tensor: tensor
