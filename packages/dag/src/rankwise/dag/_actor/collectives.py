"""Running a collective node.

The participants first exchange a digest of their inputs. If any input failed, or the inputs
differ, all skip the operation and return the same failure, so the communicator stays in step.
"""

import array
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise.comm import CollectiveMismatchError
from rankwise.comm.runtime.channels import TensorLayout, decode, encode
from rankwise.comm.runtime.collectives import GRAPH_NODE, ManagedCommunicator, dtype_code
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message
from rankwise.comm.runtime.tensors import DTYPES, check_storage
from rankwise.dag._actor.failures import failure_of
from rankwise.dag._planning.steps import Collective

# Up to this size, cloning and reducing in place is faster than reducing into a new tensor.
_COPIED_BYTES = 32 * 1024


class CollectiveMetadata(Message):
    """One rank's inputs: their shapes and dtypes, or the failure that took their place."""

    failure: Failure | None
    layouts: list[TensorLayout]


class _EncodedMetadata(NamedTuple):
    metadata: CollectiveMetadata
    data: bytes
    summary: list[int]  # the length and the digest of `data`

    @classmethod
    def of(cls, failure: Failure | None, tensors: list[Tensor]) -> "_EncodedMetadata":
        metadata = CollectiveMetadata(failure, [TensorLayout.of(tensor) for tensor in tensors])
        (data,) = encode(metadata)
        digest = int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
        return cls(metadata, data, [len(data), digest])


class CollectiveRunner:
    def __init__(self, step: Collective, communicator: ManagedCommunicator, name: str) -> None:
        self._step, self._communicator, self._name = step, communicator, name
        self._root = step.ranks[step.root]
        self._is_source = step.kind != "broadcast" or communicator.rank == self._root
        # Inputs usually match the previous execution's, and then need no new checks or digest.
        self._last_specs: list[object] = []
        self._last_metadata = _EncodedMetadata.of(None, [])

    def prepare(self, slots: list[Any]) -> Callable[[], list[Any]]:
        """Runs on the loop's thread. A background job gets copies, as methods may change inputs."""
        values = [slots[slot] for slot in self._step.inputs]
        try:
            tensors = self._check_inputs(values)
            if self._step.in_background:
                tensors = [tensor.clone() for tensor in tensors]
        except BaseException as error:
            failed = _EncodedMetadata.of(failure_of(error, self._name), [])
            return functools.partial(self._run_and_confirm, failed, [])
        return functools.partial(self._run_and_confirm, self._last_metadata, tensors)

    def _check_inputs(self, values: list[Any]) -> list[Tensor]:
        """Returns the tensors that this rank contributes, and updates `_last_metadata`."""
        specs: list[object] = [
            (value.dtype, value.shape, value.device, value.layout)
            for value in values
            if type(value) is Tensor and not (value.requires_grad or value.is_nested)
        ]
        if len(specs) != len(values) or specs != self._last_specs:
            failure = next((value for value in values if type(value) is Failure), None)
            values = _checked(self._step.kind, values) if self._is_source and not failure else []
            self._communicator.check_devices(*values)
            self._last_metadata = _EncodedMetadata.of(failure, values)
            self._last_specs = specs if len(specs) == len(values) else []
        for tensor in values:
            check_storage(tensor)
        return values

    def _run_and_confirm(self, own: _EncodedMetadata, tensors: list[Tensor]) -> list[Any]:
        results = self._run(own, tensors)
        self._communicator.confirm()
        return results

    def _run(self, own: _EncodedMetadata, tensors: list[Tensor]) -> list[Any]:
        step = self._step
        metadata = self._exchange(own)
        failure = own.metadata.failure
        if metadata is not None:
            failure = next((each.failure for each in metadata if each.failure), None)
        try:
            if failure is None:
                if step.kind == "broadcast":
                    layouts = metadata[self._root].layouts if metadata else own.metadata.layouts
                    return self._broadcast(tensors, layouts)
                if metadata is not None:
                    _check_alike(step, metadata)
                if step.kind == "allreduce":
                    return self._allreduce(tensors)
                run = self._allgather if step.kind == "allgather" else self._reducescatter
                return [run(tensor) for tensor in tensors]
        except Exception as error:
            if self._communicator.watch.closed_reason is not None:
                raise
            failure = Failure.of(error, self._name)  # a bad argument, which every rank refuses
        return [failure] * len(step.outputs)

    def _exchange(self, own: _EncodedMetadata) -> list[CollectiveMetadata] | None:
        """Every rank's metadata, or None if the digests show that all are the same."""
        summaries = self._communicator.gather_numbers(GRAPH_NODE, own.summary)
        if summaries.count(own.summary) == len(summaries):
            return None
        longest = -(-max(size for size, _ in summaries) // 8) * 8
        padded = array.array("q", own.data.ljust(longest)).tolist()
        gathered = self._communicator.gather_numbers(GRAPH_NODE, padded)
        return [
            decode([bytearray(array.array("q", words))[:size]])
            for words, (size, _) in zip(gathered, summaries, strict=True)
        ]

    def _allreduce(self, tensors: list[Tensor]) -> list[Tensor]:
        communicator, op = self._communicator, self._step.op
        if len(tensors) == 1:
            if tensors[0].nbytes <= _COPIED_BYTES:
                communicator.allreduce(result := tensors[0].clone(), None, op)
            else:
                result = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
                communicator.allreduce(tensors[0], result, op)
            return [result]
        fused = torch.cat([tensor.reshape(-1) for tensor in tensors])
        communicator.allreduce(fused, None, op)
        parts = fused.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def _allgather(self, tensor: Tensor) -> Tensor:
        by_rank = tensor.new_empty(len(self._step.ranks), *tensor.shape)
        self._communicator.allgather(tensor, by_rank)
        as_bound = _reordered(by_rank, self._step.ranks)
        return as_bound.flatten(0, 1) if tensor.dim() else as_bound

    def _reducescatter(self, tensor: Tensor) -> Tensor:
        ranks, size = self._step.ranks, len(self._step.ranks)
        if not tensor.dim() or len(tensor) % size:
            raise ValueError(
                f"reducescatter can't cut shape {tuple(tensor.shape)} into {size} equal parts "
                "along its first dimension"
            )
        parts = tensor.unflatten(0, (size, len(tensor) // size))
        result = tensor.new_empty(parts.shape[1:])
        by_rank = _reordered(parts, [ranks.index(rank) for rank in range(size)])
        self._communicator.reducescatter(by_rank, result, self._step.op)
        return result

    def _broadcast(self, tensors: list[Tensor], layouts: list[TensorLayout]) -> list[Tensor]:
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        results = copies or [layout.empty() for layout in layouts]  # only the root has tensors
        for result in results:
            self._communicator.broadcast(result, self._root)
        return results


def _checked(kind: str, values: list[Any]) -> list[Tensor]:
    for value in values:
        if not isinstance(value, Tensor):
            raise TypeError(f"{kind} needs tensors, and was given {type(value).__name__}")
        if value.is_nested or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"{kind} needs tensors that hold their own dense data, and was given a "
                f"{'nested tensor' if value.is_nested else type(value).__name__}"
            )
        dtype_code(value)
    if len({value.dtype for value in values}) > 1:
        dtypes = ", ".join(str(value.dtype) for value in values)
        raise ValueError(f"tensors fused in one {kind} must have one dtype, not {dtypes}")
    # A subclass's own code might raise on one rank, while the others wait for it.
    with torch._C.DisableTorchFunctionSubclass():
        return [Tensor.detach(value) for value in values]


def _check_alike(step: Collective, metadata: list[CollectiveMetadata]) -> None:
    described = [
        " and ".join(f"{layout.shape} of {DTYPES[layout.dtype]}" for layout in each.layouts)
        for each in metadata
    ]
    if len(set(described)) > 1:
        given = "; ".join(f"input {i} is {described[r]}" for i, r in enumerate(step.ranks))
        raise CollectiveMismatchError(f"{step.kind} needs tensors of one shape and dtype: {given}")


def _reordered(rows: Tensor, order: Sequence[int]) -> Tensor:
    return rows if list(order) == sorted(order) else rows[list(order)]
