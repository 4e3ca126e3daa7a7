"""The generators that a sampler draws from, and the state that all ranks' samplers share."""

import contextlib
import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.utils.data import Sampler

from rankwise.train._worker import generators
from rankwise.train._worker.generators import RandomSource


def samplers_in(sampler: object) -> list[Any]:
    """The sampler, and all samplers that it wraps."""
    found = [sampler]
    for each in found:
        for name, value in getattr(each, "__dict__", {}).items():
            is_sampler = name == "sampler" or isinstance(value, Sampler)
            if is_sampler and not any(value is other for other in found):
                found.append(value)
    return found


def own_sources(sampler: object) -> list[RandomSource]:
    """The generators that the sampler, or any that it wraps, keeps as attributes."""
    values = (v for each in samplers_in(sampler) for v in getattr(each, "__dict__", {}).values())
    sources = []
    for value in {id(each): each for each in values}.values():
        if isinstance(value, torch.Generator) and value is not torch.default_generator:
            sources.append(generators.of_torch(value))
        elif isinstance(value, numpy.random.RandomState):
            sources.append(generators.of_numpy(value))
        elif isinstance(value, numpy.random.Generator):
            sources.append(generators.of_numpy_bits(value.bit_generator))
        elif type(value) is random.Random:
            sources.append(generators.of_python(value))
    return sources


def _mix(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest())


def _seed_of(source: RandomSource) -> int:
    return source.initial_seed() if source.initial_seed else _mix(source.get_state())


# The seeds that no user set: a worker imports this module before any user code runs.
_UNSEEDED = frozenset(map(_seed_of, generators.global_sources()))


def users_seed(source: RandomSource) -> int:
    """The user's seed, or 0 if none was set, so that an epoch's order survives a restart."""
    return 0 if (seed := _seed_of(source)) in _UNSEEDED else seed


def state_for(source: RandomSource, seed: int, epoch: int) -> Any:
    assert source.seed is not None
    own = source.get_state()
    source.seed(_mix(seed, epoch))
    state = source.get_state()
    source.set_state(own)
    return state


class SharedRandomState:
    """States that all ranks' samplers draw from, whatever else each rank draws in between."""

    def __init__(self, sources: Sequence[RandomSource], states: Sequence[Any]) -> None:
        self._sources, self._states = sources, states

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """A generator that is in the shared state already just moves on, as in plain PyTorch."""
        with contextlib.ExitStack() as undo:
            for source, shared in zip(self._sources, self._states, strict=True):
                if (own := source.get_state()) != shared:
                    undo.callback(source.set_state, own)
                    source.set_state(shared)
            yield
            self._states = [source.get_state() for source in self._sources]
