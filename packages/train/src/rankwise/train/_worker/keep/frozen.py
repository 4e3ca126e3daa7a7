"""Finds the frozen parameters that a commit needn't copy again."""

import functools
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from rankwise.comm.runtime.tensors import flat_bytes
from rankwise.train._worker.keep.capture import CapturedState, Key, is_dtensor, local_part
from rankwise.train._worker.keep.digests import sample_digest

# A tensor's address, its counts of writes as a DTensor and as itself, and its digest.
_Signs = tuple[int, int, int, int]
# With the tensor, which is held so that no other can get its address.
_Sightings = dict[Key, tuple[Tensor, _Signs]]


class FrozenParameters:
    """torch doesn't count a write through `.data`, and a digest sees only a sample. So before a
    commit is handed on, its verifier compares in full."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [(p, is_dtensor(p)) for p in parameters if not p.is_inference()]
        self._seen: _Sightings = {}

    def unchanged(self, state: CapturedState, digests: Mapping[Key, int]) -> set[Key]:
        """The keys that look as they did at the last call."""
        frozen = {
            (local_part(each) if is_sharded else each).data_ptr()
            for each, is_sharded in self._parameters
            if not each.requires_grad
        }
        earlier, self._seen = self._seen, {}
        for key, tensor in state.tensors.items():
            if (address := tensor.data_ptr()) in frozen:
                writes = state.sharded[key]._version if key in state.sharded else 0
                self._seen[key] = tensor, (address, writes, tensor._version, digests[key])
        return {k for k, seen in self._seen.items() if k in earlier and earlier[k][1] == seen[1]}

    def forget(self) -> None:
        self._seen = {}

    def verifier(self, copies: Mapping[Key, Tensor]) -> Callable[[], str | None]:
        return functools.partial(_find_missed_write, self._seen, copies)


def _find_missed_write(seen: _Sightings, copies: Mapping[Key, Tensor]) -> str | None:
    for key in seen.keys() & copies.keys():
        live, (*_, writes, digest) = seen[key]
        # On a stream of its own, as the function's may wait in NCCL for ever.
        with torch.cuda.stream(torch.cuda.Stream(live.device) if live.is_cuda else None):
            looks_unchanged = live._version == writes and sample_digest(live) == digest
            if looks_unchanged and not _same_bytes(flat_bytes(live).cpu(), copies[key]):
                return (
                    f"a frozen parameter of {key[0]}, of shape {tuple(live.shape)}, was written "
                    "through .data, and a commit missed that; write to the parameter itself, "
                    "under torch.no_grad()"
                )
    return None


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    if len(one) % 8 == 0 and one.storage_offset() % 8 == 0 and len(one):
        one, other = one.view(torch.int64), other.view(torch.int64)  # eight times as fast
    return torch.equal(one, other)
