"""Running a collective node.

The participants first exchange a digest of their inputs. Unless all are sound and alike, all skip
the operation and take the same failure as their result, so the communicator stays in step.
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

# Up to this size, a copy costs less than leaving the communicator's in-place short cut.
_COPIED_BYTES = 32 * 1024


class Offer(Message):
    """What one participant brings."""

    failure: Failure | None
    layouts: list[TensorLayout]


class _Sealed(NamedTuple):
    offer: Offer
    text: bytes
    summary: list[int]  # the text's length and its digest

    @classmethod
    def of(cls, offer: Offer) -> "_Sealed":
        (text,) = encode(offer)
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
        return cls(offer, text, [len(text), digest])


class CollectiveRunner:
    def __init__(self, step: Collective, communicator: ManagedCommunicator, name: str) -> None:
        self._step, self._communicator, self._name = step, communicator, name
        self._root = step.ranks[step.root]
        self._is_source = step.kind != "broadcast" or communicator.rank == self._root
        # Most executions bring tensors like the last one's, which need no new checks or digest.
        self._usual_forms: list[object] = []
        self._usual = _Sealed.of(Offer(None, []))

    def prepare(self, slots: list[Any]) -> Callable[[], list[Any]]:
        """On the loop's thread. A background job gets copies, as methods may change its inputs."""
        values = [slots[slot] for slot in self._step.inputs]
        try:
            tensors = self._accept(values)
            if self._step.in_background:
                tensors = [tensor.clone() for tensor in tensors]
        except BaseException as error:
            refusal = _Sealed.of(Offer(failure_of(error, self._name), []))
            return functools.partial(self._run_to_end, refusal, [])
        return functools.partial(self._run_to_end, self._usual, tensors)

    def _accept(self, values: list[Any]) -> list[Tensor]:
        """The tensors that this rank brings, which `_usual` then describes."""
        forms: list[object] = [
            (value.dtype, value.shape, value.device, value.layout)
            for value in values
            if type(value) is Tensor and not (value.requires_grad or value.is_nested)
        ]
        if len(forms) != len(values) or forms != self._usual_forms:
            failure = next((value for value in values if type(value) is Failure), None)
            values = _checked(self._step.kind, values) if self._is_source and not failure else []
            self._communicator.check_devices(*values)
            self._usual = _Sealed.of(Offer(failure, [TensorLayout.of(tensor) for tensor in values]))
            self._usual_forms = forms if len(forms) == len(values) else []
        for tensor in values:
            check_storage(tensor)
        return values

    def _run_to_end(self, own: _Sealed, tensors: list[Tensor]) -> list[Any]:
        results = self._run(own, tensors)
        self._communicator.confirm()
        return results

    def _run(self, own: _Sealed, tensors: list[Tensor]) -> list[Any]:
        step, communicator = self._step, self._communicator
        offers = _exchange(communicator, own)
        failure = own.offer.failure
        if offers is not None:
            failure = next((offer.failure for offer in offers if offer.failure), None)
        try:
            if failure is None:
                if step.kind == "broadcast":
                    layouts = offers[self._root].layouts if offers else own.offer.layouts
                    return _broadcast(communicator, tensors, layouts, self._root)
                if offers is not None:
                    _check_alike(step, offers)
                return _OPERATIONS[step.kind](communicator, tensors, step)
        except Exception as error:
            if communicator.watch.ending is not None:
                raise
            failure = Failure.of(error, self._name)  # refused on every rank alike
        return [failure] * len(step.outputs)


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


def _exchange(communicator: ManagedCommunicator, own: _Sealed) -> list[Offer] | None:
    """Every rank's offer, or None if all are the same, which their digests show."""
    summaries = communicator.gather_numbers(GRAPH_NODE, own.summary)
    if summaries.count(own.summary) == len(summaries):
        return None
    longest = -(-max(size for size, _ in summaries) // 8) * 8
    texts = communicator.gather_numbers(
        GRAPH_NODE, array.array("q", own.text.ljust(longest)).tolist()
    )
    return [
        decode([bytearray(array.array("q", words))[:size]])
        for words, (size, _) in zip(texts, summaries, strict=True)
    ]


def _check_alike(step: Collective, offers: list[Offer]) -> None:
    def describe(offer: Offer) -> str:
        return " and ".join(f"{each.shape} of {DTYPES[each.dtype]}" for each in offer.layouts)

    if len(set(map(describe, offers))) > 1:
        given = "; ".join(f"input {i} is {describe(offers[r])}" for i, r in enumerate(step.ranks))
        raise CollectiveMismatchError(f"{step.kind} needs tensors of one shape and dtype: {given}")


def _allreduce(
    communicator: ManagedCommunicator, tensors: list[Tensor], step: Collective
) -> list[Tensor]:
    if len(tensors) == 1:
        if tensors[0].nbytes <= _COPIED_BYTES:
            communicator.allreduce(result := tensors[0].clone(), None, step.op)
        else:
            result = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
            communicator.allreduce(tensors[0], result, step.op)
        return [result]
    fused = torch.cat([tensor.reshape(-1) for tensor in tensors])
    communicator.allreduce(fused, None, step.op)
    parts = fused.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _allgather(
    communicator: ManagedCommunicator, tensors: list[Tensor], step: Collective
) -> list[Tensor]:
    results = []
    for tensor in tensors:
        by_rank = tensor.new_empty(len(step.ranks), *tensor.shape)
        communicator.allgather(tensor, by_rank)
        as_bound = _reordered(by_rank, step.ranks)
        results.append(as_bound.flatten(0, 1) if tensor.dim() else as_bound)
    return results


def _reducescatter(
    communicator: ManagedCommunicator, tensors: list[Tensor], step: Collective
) -> list[Tensor]:
    size, results = len(step.ranks), []
    for tensor in tensors:
        if not tensor.dim() or len(tensor) % size:
            raise ValueError(
                f"reducescatter can't cut shape {tuple(tensor.shape)} into {size} equal parts "
                "along its first dimension"
            )
        parts = tensor.unflatten(0, (size, len(tensor) // size))
        results.append(tensor.new_empty(parts.shape[1:]))
        by_rank = _reordered(parts, [step.ranks.index(rank) for rank in range(size)])
        communicator.reducescatter(by_rank, results[-1], step.op)
    return results


def _broadcast(
    communicator: ManagedCommunicator, tensors: list[Tensor], layouts: list[TensorLayout], root: int
) -> list[Tensor]:
    results = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors] or [
        layout.empty() for layout in layouts
    ]
    for result in results:
        communicator.broadcast(result, root)
    return results


def _reordered(rows: Tensor, order: Sequence[int]) -> Tensor:
    return rows if list(order) == sorted(order) else rows[list(order)]


_OPERATIONS = {"allreduce": _allreduce, "allgather": _allgather, "reducescatter": _reducescatter}
