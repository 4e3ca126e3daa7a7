"""Running a collective node.

The participants first exchange a digest of their inputs. Unless all are sound and alike, all skip
the operation and take the same failure as their result, so the communicator stays in step.
"""

import array
import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from rankwise.comm import CollectiveMismatchError
from rankwise.comm._channels.codec import Layout
from rankwise.comm._collectives.calls import GRAPH_NODE
from rankwise.comm._collectives.managed import ManagedCommunicator
from rankwise.comm._failure import Failure
from rankwise.comm._tensors import DTYPE_CODES, DTYPES
from rankwise.dag._planning.steps import Collective


class Offer(msgspec.Struct, array_like=True):
    """What one participant brings."""

    failure: Failure | None
    layouts: list[Layout]


class CollectiveJob:
    """Made on the loop's thread. In the background it uses copies, as methods may change inputs."""

    def __init__(self, step: Collective, values: list[Any], is_source: bool, name: str) -> None:
        self._step, self._name = step, name
        self._tensors: list[Tensor] = []
        failure = next((value for value in values if type(value) is Failure), None)
        if failure is None and is_source:
            try:
                self._tensors = _checked(step.kind, values, copy=step.in_background)
            except (TypeError, ValueError) as error:
                failure = Failure.of(error, name)
        self._offer = Offer(failure, [Layout.of(tensor) for tensor in self._tensors])

    def run(self, communicator: ManagedCommunicator) -> list[Any]:
        step = self._step
        offers = _exchange(communicator, self._offer)
        try:
            failure = next((offer.failure for offer in offers if offer.failure), None)
            if failure is None:
                if step.kind == "broadcast":
                    root = step.ranks[step.root]
                    return _broadcast(communicator, self._tensors, offers[root].layouts, root)
                _check_alike(step, offers)
                return _OPERATIONS[step.kind](communicator, self._tensors, step)
        except Exception as error:
            if communicator._watch.ending is not None:
                raise
            failure = Failure.of(error, self._name)  # refused on every rank alike
        return [failure] * len(step.outputs)


def _checked(kind: str, values: list[Any], copy: bool) -> list[Tensor]:
    for value in values:
        if not isinstance(value, Tensor) or value.dtype not in DTYPE_CODES or value.is_sparse:
            raise TypeError(f"{kind} needs dense tensors, and was given {type(value).__name__}")
    if len({value.dtype for value in values}) > 1:
        dtypes = ", ".join(str(value.dtype) for value in values)
        raise ValueError(f"tensors fused in one {kind} must have one dtype, not {dtypes}")
    return [value.detach().clone() if copy else value.detach() for value in values]


def _exchange(communicator: ManagedCommunicator, offer: Offer) -> list[Offer]:
    """Every rank's offer. They travel in full only if their digests differ."""
    text = msgspec.msgpack.encode(offer)
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
    summaries = communicator._gather(GRAPH_NODE, [len(text), digest])
    if summaries.count(summaries[0]) == len(summaries):
        return [offer] * len(summaries)
    longest = -(-max(size for size, _ in summaries) // 8) * 8
    texts = communicator._gather(GRAPH_NODE, array.array("q", text.ljust(longest)).tolist())
    return [
        msgspec.msgpack.decode(array.array("q", words).tobytes()[:size], type=Offer)
        for words, (size, _) in zip(texts, summaries, strict=True)
    ]


def _check_alike(step: Collective, offers: list[Offer]) -> None:
    def describe(offer: Offer) -> str:
        return " and ".join(f"{each.shape} of {DTYPES[each.dtype]}" for each in offer.layouts)

    if offers.count(offers[0]) != len(offers) and len(set(map(describe, offers))) > 1:
        given = "; ".join(f"input {i} is {describe(offers[r])}" for i, r in enumerate(step.ranks))
        raise CollectiveMismatchError(f"{step.kind} needs tensors of one shape and dtype: {given}")


def _allreduce(
    communicator: ManagedCommunicator, tensors: list[Tensor], step: Collective
) -> list[Tensor]:
    if len(tensors) == 1:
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
    communicator: ManagedCommunicator, tensors: list[Tensor], layouts: list[Layout], root: int
) -> list[Tensor]:
    results = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors] or [
        layout.restore(torch.empty(layout.shape, dtype=DTYPES[layout.dtype], device="cpu"))
        for layout in layouts
    ]
    for result in results:
        communicator.broadcast(result, root)
    return results


def _reordered(rows: Tensor, order: Sequence[int]) -> Tensor:
    return rows if list(order) == sorted(order) else rows[list(order)]


_OPERATIONS = {"allreduce": _allreduce, "allgather": _allgather, "reducescatter": _reducescatter}
