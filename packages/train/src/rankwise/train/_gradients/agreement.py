"""Checking, in each step, that the ranks would compute the same from the same microbatch."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree

from rankwise.comm import CollectiveMismatchError
from rankwise.comm.runtime.platform import cpu_flags
from rankwise.train._errors import logger
from rankwise.train._gradients.buffers import words_of
from rankwise.train._gradients.group import DefaultGroup
from rankwise.train._gradients.parts import ModelParts

T = TypeVar("T")

_DIGEST_BYTES = 8
_PLAIN = (int, float, range, str, bytes, numpy.generic)
# A step checks one of so many parts of a large weight. Ranks that drift apart differ in all.
_PARTS, _LARGE_WORDS = 8, 4096
_SAME_CALL = "every rank passes the whole step's microbatches, not its own share"
_REMEDIES = {
    "seed": "pass the same on every rank, such as the step's number",
    "number of microbatches": _SAME_CALL,
    "first microbatch's checksum": _SAME_CALL,
    "CPU capability": "set ATEN_CPU_CAPABILITY on every host to the lowest",
    "thread count": "give enable_reproducibility the same num_threads on every rank",
    "modules in eval mode": "call model.train() on every rank",
}


class RankAgreement:
    """One step's check. It rides on the message that the ranks exchange anyway."""

    def __init__(
        self, group: DefaultGroup, parts: ModelParts, microbatches: Sequence[Any], seed: int
    ) -> None:
        self._group, self._parts = group, parts
        self._settings = _settings(parts, microbatches, seed) if group.size > 1 else {}

    def start(self) -> None:
        """Before a model's first step. Ranks whose weights differ get rank 0's, as from DDP."""
        by_rank = self._gather(True, _hardware(self._parts))
        if (rank := _first_unlike_rank_0(by_rank)) and self._group.rank == 0:
            logger.warning(
                "rank 0 and rank %d have different processors (%s; %s), so the weights may depend "
                "on which rank computes a microbatch; use one kind to get the same bits",
                *(rank, by_rank[0], by_rank[rank]),
            )
        _start_from_rank_0(self._group, self._parts.weights(with_frozen=True))

    def gather(self, value: T) -> list[T]:
        return self._gather(False, value)

    def weights_digest(self, step: int) -> bytes:
        weights = self._parts.weights(with_frozen=False).values() if self._group.size > 1 else ()
        return _digest(_checksums(weights, step))

    def check_weights(self, digests: Sequence[bytes]) -> None:
        if _first_unlike_rank_0(digests):
            differing = _differing(self._group, self._parts.weights(with_frozen=False))
            name, rank = next(iter(differing.items()))
            raise CollectiveMismatchError(
                f"{name} differs between rank 0 and rank {rank}; between calls of "
                "accumulate_gradients, every rank must update or load the model in the same way"
            )

    def _gather(self, is_start: bool, value: T) -> list[T]:
        settings = self._settings | {"use of a new model": is_start}
        digests, values = zip(*self._group.gather((_digest(settings), value)), strict=True)
        if _first_unlike_rank_0(digests):
            raise _settings_error(self._group.gather(settings))
        return list(values)


def _first_unlike_rank_0(by_rank: Sequence[object]) -> int:
    """0 if all are alike."""
    return next((rank for rank, each in enumerate(by_rank) if each != by_rank[0]), 0)


def _settings(parts: ModelParts, microbatches: Sequence[Any], seed: int) -> dict[str, Any]:
    device = parts.parameters[0].device.type
    weights = parts.weights(with_frozen=True).items()
    return {
        "seed": seed,
        "number of microbatches": len(microbatches),
        "first microbatch's checksum": _sample(microbatches),
        "torch version": str(torch.__version__),
        "device": device,
        "CPU capability": device == "cpu" and torch.backends.cpu.get_cpu_capability(),
        "thread count": torch.get_num_threads(),
        "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        "default dtype": torch.get_default_dtype(),
        "use of deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "float32 precision": (
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        ),
        "modules in eval mode": parts.in_eval_mode,
        "weights": [(name, *weight.shape, weight.dtype) for name, weight in weights],
        "frozen parameters": list(parts.frozen),
        "gradient layouts": [spec and (spec.kind[1], spec.stride) for spec in parts.specs],
    }


def _sample(microbatches: Sequence[Any]) -> str | None:
    """Only what is in memory is looked into: another sequence may load its items."""
    if type(microbatches) not in (list, tuple, range, Tensor, numpy.ndarray):
        return None
    leaves = list(_leaves(microbatches[0]))
    tensors = [leaf for leaf in leaves if type(leaf) is Tensor and not leaf.is_nested]
    arrays = [leaf for leaf in leaves if type(leaf) is numpy.ndarray and not leaf.dtype.hasobject]
    numbers = [leaf for leaf in leaves if isinstance(leaf, _PLAIN)]
    hashes = [hashlib.blake2b(array.tobytes()).digest() for array in arrays]
    return _digest((_checksums(tensors), hashes, numbers)).hex()


def _leaves(value: object) -> Iterator[object]:
    """Also inside what torch's pytrees don't know, such as a tokenizer's output."""
    for leaf in _pytree.tree_leaves(value):
        if isinstance(leaf, collections.UserDict | dict):
            yield from _leaves(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _leaves([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        else:
            yield leaf


def _checksums(tensors: Iterable[Tensor], step: int | None = None) -> list[int]:
    """Integer sums, which are exact in any order. With a `step`, only of that step's parts."""
    sums = []
    for words in map(words_of, tensors):
        if step is not None and len(words) >= _LARGE_WORDS:
            size = -(-len(words) // _PARTS)
            words = words[step % _PARTS * size :][:size]
        sums.append(words.sum(dtype=words.dtype))
    runs = itertools.groupby(sums, lambda each: each.device)  # one wait for each GPU
    return [number for _, run in runs for number in torch.stack(list(run)).tolist()]


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=_DIGEST_BYTES).digest()


def _settings_error(by_rank: list[dict[str, Any]]) -> CollectiveMismatchError:
    name, rank, first, other = next(
        (name, rank, first, settings[name])
        for name, first in by_rank[0].items()
        for rank, settings in enumerate(by_rank)
        if settings[name] != first
    )
    if isinstance(first, list):
        pairs = itertools.zip_longest(first, other, fillvalue="no more")
        first, other = next(pair for pair in pairs if pair[0] != pair[1])
    return CollectiveMismatchError(
        f"in accumulate_gradients, the ranks differ in their {name}: rank 0 has {first}, and "
        f"rank {rank} has {other}; {_REMEDIES.get(name, 'make them the same on every rank')}"
    )


def _differing(group: DefaultGroup, weights: dict[str, Tensor]) -> dict[str, int]:
    """For each weight that some rank has otherwise than rank 0, the first such rank."""
    by_weight = zip(*group.gather(_checksums(weights.values())), strict=True)
    return {
        name: rank
        for name, sums in zip(weights, by_weight, strict=True)
        if (rank := _first_unlike_rank_0(sums))
    }


def _start_from_rank_0(group: DefaultGroup, weights: dict[str, Tensor]) -> None:
    differing = _differing(group, weights)
    for name in differing:
        group.copy_from_rank_0(weights[name])
    if differing and group.rank == 0:
        logger.warning(
            "the ranks began with different weights (%s on rank %d), so all now have rank 0's; "
            "to repeat a run, call enable_reproducibility(seed) before making the model",
            *next(iter(differing.items())),
        )


def _hardware(parts: ModelParts) -> str:
    device = parts.parameters[0].device
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu()


@functools.cache
def _cpu() -> str:
    """The features by which MKL and oneDNN choose kernels. Only AMD has sse4a."""
    prefixes = ("avx", "amx", "fma", "sse4a", "asimd", "sve", "bf16")
    return " ".join(sorted(flag for flag in cpu_flags() if flag.startswith(prefixes)))
