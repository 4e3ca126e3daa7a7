"""Finds the frozen parameters that a commit needn't copy again."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.comm.runtime.tensors import flat_bytes
from rankwise.train._worker.keep.capture import CapturedState, Key, local_part
from rankwise.train._worker.keep.digests import sample_digest


class _Sighting(NamedTuple):
    tensor: Tensor  # held, so that no other tensor can get its address
    signs: tuple[int, ...]  # its address, its count of writes, and its digest


class FrozenParameters:
    """torch doesn't count a write through `.data`, and a digest sees only a sample. So before a
    commit is handed on, `verify` compares in full."""

    def __init__(self) -> None:
        self._seen: dict[Key, _Sighting] = {}
        self._addresses: set[int] = set()

    def follow(self, parameters: Iterable[Tensor]) -> None:
        frozen = (each for each in parameters if not (each.requires_grad or each.is_inference()))
        self._addresses = {local_part(each).data_ptr() for each in frozen}

    def unchanged(self, state: CapturedState, digests: Mapping[Key, int]) -> set[Key]:
        """The keys that look as they did at the last call."""
        earlier, self._seen = self._seen, {}
        for key, tensor in state.tensors.items():
            if (address := tensor.data_ptr()) in self._addresses:
                writes = state.sharded.get(key, tensor)._version
                self._seen[key] = _Sighting(tensor, (address, writes, digests[key]))
        return {k for k, seen in self._seen.items() if k in earlier and earlier[k][1] == seen[1]}

    def forget(self) -> None:
        self._seen = {}

    def verifier(self, copies: Mapping[Key, Tensor]) -> "Verifier":
        """`copies` are those that a commit did not write again."""
        return Verifier({key: (self._seen[key], copy) for key, copy in copies.items()})


class Verifier:
    def __init__(self, copies: Mapping[Key, tuple[_Sighting, Tensor]]) -> None:
        self._copies = {key: (*each, each[0].tensor._version) for key, each in copies.items()}

    def __call__(self) -> str | None:
        for key, ((live, signs), copy, writes) in self._copies.items():
            # On a stream of its own, as the function's may wait in NCCL for ever.
            with torch.cuda.stream(torch.cuda.Stream(live.device) if live.is_cuda else None):
                looks_unchanged = live._version == writes and sample_digest(live) == signs[-1]
                if looks_unchanged and not _same_bytes(flat_bytes(live).cpu(), copy):
                    return (
                        f"a frozen parameter of {key[0]}, of shape {tuple(live.shape)}, was "
                        "written through .data, and a commit missed that; write to the parameter "
                        "itself, under torch.no_grad()"
                    )
        return None


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    if len(one) % 8 == 0 and one.storage_offset() % 8 == 0 and len(one):
        one, other = one.view(torch.int64), other.view(torch.int64)  # eight times as fast
    return torch.equal(one, other)
