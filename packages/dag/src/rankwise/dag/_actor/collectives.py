"""Running a collective node.

Each participant's call carries a digest of its inputs, and runs only if all digests agree. If not,
they exchange the details and return the same failure, so the communicator stays in step.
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
from rankwise.comm.runtime.collectives import (
    ALLGATHER,
    ALLREDUCE,
    BARRIER,
    BROADCAST,
    GRAPH_NODE,
    REDUCESCATTER,
    ManagedCommunicator,
    dtype_code,
)
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message
from rankwise.comm.runtime.tensors import DTYPES, check_storage
from rankwise.dag._actor.failures import failure_of
from rankwise.dag._planning.steps import Collective


class CollectiveMetadata(Message):
    """One rank's inputs: their shapes and dtypes, or the failure that took their place.

    It has both if the inputs were tensors, and the collective refused them.
    """

    failure: Failure | None
    layouts: list[TensorLayout]


class _EncodedMetadata(NamedTuple):
    metadata: CollectiveMetadata
    data: bytes
    digest: int

    @classmethod
    def of(cls, failure: Failure | None, layouts: list[TensorLayout]) -> "_EncodedMetadata":
        metadata = CollectiveMetadata(failure, layouts)
        (data,) = encode(metadata)
        digest = 1 + int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
        return cls(metadata, data, digest)


class CollectiveRunner:
    def __init__(self, step: Collective, communicator: ManagedCommunicator, name: str) -> None:
        self._step, self._communicator, self._name = step, communicator, name
        self._root = step.ranks[step.root]
        self._is_source = step.kind != "broadcast" or communicator.rank == self._root
        # Inputs usually match the previous execution's, and then need no new checks or digest.
        self._last_specs: list[object] = []
        self._last_metadata = self._nothing = _EncodedMetadata.of(None, [])
        # What a broadcast's receiver expects: the root's last metadata.
        self._expected = self._nothing
        self._operation: Callable[[_EncodedMetadata, list[Tensor]], list[Tensor] | None] = {
            "allreduce": self._allreduce,
            "allgather": self._allgather,
            "reducescatter": self._reducescatter,
            "broadcast": self._broadcast,
        }[step.kind]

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
            self._last_metadata = _EncodedMetadata.of(failure, list(map(TensorLayout.of, values)))
            self._last_specs = specs if len(specs) == len(values) else []
        for tensor in values:
            check_storage(tensor)
        return values

    def _run_and_confirm(self, own: _EncodedMetadata, tensors: list[Tensor]) -> list[Any]:
        results = self._run(own, tensors)
        self._communicator.confirm()
        return results

    def _run(self, own: _EncodedMetadata, tensors: list[Tensor]) -> list[Any]:
        claim = own if self._is_source else self._expected
        is_guess = not self._is_source and claim is not self._nothing
        while (failure := own.metadata.failure) is None:
            try:
                results = self._operation(claim, tensors)
            except Exception as error:
                if self._communicator.watch.closed_reason is not None:
                    raise
                # Either no peer has seen this call, or all have refused it alike.
                if is_guess:  # there is no room for the last shapes, which may have changed
                    self._expected = claim = self._nothing
                else:
                    own = _EncodedMetadata.of(Failure.of(error, self._name), own.metadata.layouts)
                continue
            finally:
                is_guess = False
            if results is not None:
                return self._arranged(results, tensors)
            metadata = self._exchange(own)
            if (failure := _first_failure(self._step, metadata, self._name)) is not None:
                break
            # The inputs go together after all: a receiver guessed wrong, or the devices differ.
            self._expected = claim = _EncodedMetadata.of(None, metadata[self._root].layouts)
        else:
            if not self._communicator.if_agreed(own.digest, BARRIER):
                failure = _first_failure(self._step, self._exchange(own), self._name)
        return [failure] * len(self._step.outputs)

    def _arranged(self, results: list[Tensor], tensors: list[Tensor]) -> list[Any]:
        """The peers have gone on by now, so a failure here is this rank's alone."""
        step = self._step
        try:
            if step.kind == "allgather":
                rows = [_reordered(by_rank, step.ranks) for by_rank in results]
                return [each.flatten(0, 1) if each.dim() > 1 else each for each in rows]
            if step.kind == "allreduce" and len(tensors) > 1:
                parts = results[0].split([tensor.numel() for tensor in tensors])
                return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
        except Exception as error:
            return [Failure.of(error, self._name)] * len(step.outputs)
        return results

    def _exchange(self, own: _EncodedMetadata) -> list[CollectiveMetadata]:
        sizes = [size for (size,) in self._communicator.gather_numbers(GRAPH_NODE, [len(own.data)])]
        padded = array.array("q", own.data.ljust(-(-max(sizes) // 8) * 8)).tolist()
        gathered = self._communicator.gather_numbers(GRAPH_NODE, padded)
        return [
            decode([bytearray(array.array("q", words))[:size]])
            for words, size in zip(gathered, sizes, strict=True)
        ]

    # Each operation returns None if the ranks' claims differ. Nothing may fail after its last call.

    def _allreduce(self, claim: _EncodedMetadata, tensors: list[Tensor]) -> list[Tensor] | None:
        if len(tensors) == 1:
            send = tensors[0]
            result = torch.empty_like(send, memory_format=torch.contiguous_format)
        else:
            send = result = torch.cat([tensor.reshape(-1) for tensor in tensors])
        if not self._communicator.if_agreed(claim.digest, ALLREDUCE, send, result, self._step.op):
            return None
        return [result]

    def _allgather(self, claim: _EncodedMetadata, tensors: list[Tensor]) -> list[Tensor] | None:
        results = []
        for tensor in tensors:
            by_rank = tensor.new_empty(len(self._step.ranks), *tensor.shape)
            if not self._communicator.if_agreed(claim.digest, ALLGATHER, tensor, by_rank):
                return None
            results.append(by_rank)
        return results

    def _reducescatter(self, claim: _EncodedMetadata, tensors: list[Tensor]) -> list[Tensor] | None:
        ranks, size, op = self._step.ranks, len(self._step.ranks), self._step.op
        results = []
        for tensor in tensors:
            if not tensor.dim() or len(tensor) % size:
                raise ValueError(
                    f"reducescatter can't cut shape {tuple(tensor.shape)} into {size} equal parts "
                    "along its first dimension"
                )
            parts = tensor.unflatten(0, (size, len(tensor) // size))
            results.append(result := tensor.new_empty(parts.shape[1:]))
            by_rank = _reordered(parts, [ranks.index(rank) for rank in range(size)])
            if not self._communicator.if_agreed(claim.digest, REDUCESCATTER, by_rank, result, op):
                return None
        return results

    def _broadcast(self, claim: _EncodedMetadata, tensors: list[Tensor]) -> list[Tensor] | None:
        if not claim.metadata.layouts:  # a receiver that has nothing to expect yet
            self._communicator.if_agreed(claim.digest, BARRIER)
            return None
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        # Only the root has tensors.
        results = copies or [layout.empty() for layout in claim.metadata.layouts]
        for each in results:
            if not self._communicator.if_agreed(
                claim.digest, BROADCAST, each, each, root=self._root
            ):
                return None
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


def _first_failure(
    step: Collective, metadata: list[CollectiveMetadata], origin: str
) -> Failure | None:
    """A failed input, or else a mismatch, or else a refusal, which a mismatch might explain."""
    failures = [each.failure for each in metadata if each.failure and not each.layouts]
    described = [
        " and ".join(f"{layout.shape} of {DTYPES[layout.dtype]}" for layout in each.layouts)
        for each in metadata
    ]
    if not failures and step.kind != "broadcast" and len(set(described)) > 1:
        given = "; ".join(f"input {i} is {described[r]}" for i, r in enumerate(step.ranks))
        message = f"{step.kind} needs tensors of one shape and dtype: {given}"
        return Failure.of(CollectiveMismatchError(message), origin)
    return next(iter(failures or [each.failure for each in metadata if each.failure]), None)


def _reordered(rows: Tensor, order: Sequence[int]) -> Tensor:
    return rows if list(order) == sorted(order) else rows[list(order)]
