"""Wraps any sampler so that it yields only one rank's part."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from rankwise.train._data import randomness
from rankwise.train._worker import generators, session

T = TypeVar("T")

_FIXED = frozenset({SequentialSampler, BatchSampler, list, tuple, range})
_BUILT_IN = _FIXED | {RandomSampler, SubsetRandomSampler, WeightedRandomSampler}
# Torch's own samplers keep no position, so reading far ahead in them changes nothing.
_READ_AHEAD = 1024


def every_nth(items: Iterable[T], rank: int, world_size: int) -> Iterator[T]:
    """The first few items repeat at the end, so that all ranks get equally many."""
    rest = iter(items)
    first = row = list(itertools.islice(rest, world_size))
    while row:
        yield row[rank] if rank < len(row) else first[(rank - len(row)) % len(first)]
        row = list(itertools.islice(rest, world_size))


class RankSampler(DistributedSampler[Any]):
    """Every rank runs the sampler on rank 0's random state, and keeps every n-th item.

    After `set_epoch`, the order depends only on rank 0's seed and the epoch, so a resumed run
    repeats it. This subclasses DistributedSampler since scripts check for that before `set_epoch`.
    """

    def __init__(
        self,
        sampler: Any,
        rank: int,
        world_size: int,
        items_per_step: int,
        dataset_size: int | None,
    ) -> None:
        samplers = randomness.samplers_in(sampler)
        kinds = {type(each) for each in samplers}
        self.rank, self.num_replicas, self.epoch = rank, world_size, 0
        self._is_random, self._has_epoch = not kinds <= _FIXED, False
        self._chunk = world_size * (_READ_AHEAD if kinds <= _BUILT_IN else items_per_step)
        self._is_torchs = kinds <= _BUILT_IN  # no sampler class is the user's own
        # Identifies the loader in broadcasts, in case the ranks don't all have the same loaders.
        self._topic = (dataset_size, *(type(each).__name__ for each in samplers))
        self._agreed_in: session.Session | None = None
        self._sampler = sampler
        self._seeds = [randomness.users_seed(source) for source in self._reseeded()]

    def __len__(self) -> int:
        return -(-len(self._sampler) // self.num_replicas)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self) * self.num_replicas

    def __iter__(self) -> Iterator[Any]:
        yield from every_nth(self._all_items(), self.rank, self.num_replicas)
        self.epoch += 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._has_epoch = epoch, True
        samplers = randomness.samplers_in(self._sampler)
        if outermost := [each for each in samplers if hasattr(each, "set_epoch")][:1]:
            outermost[0].set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        """Forwards to the wrapped sampler, for attributes such as `weights` or `state_dict`."""
        if name == "_sampler" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("_") or name in ("rank", "num_replicas", "epoch")
        if is_own or not hasattr(self._sampler, name):
            super().__setattr__(name, value)
        else:
            setattr(self._sampler, name, value)

    def _all_items(self) -> Iterator[Any]:
        state = self._shared_state()
        with state.swapped_in():
            # A batch sampler may use one list over and over.
            items = (each[:] if type(each) is list else each for each in self._sampler)
        while True:
            with state.swapped_in():
                chunk = list(itertools.islice(items, self._chunk))
            yield from chunk
            if len(chunk) < self._chunk:
                return

    def _reseeded(self) -> list[generators.RandomSource]:
        """The generators that `set_epoch` reseeds. A user's sampler class must seed its own."""
        if self._is_torchs:
            default = generators.of_torch(torch.default_generator)
            return [default, *randomness.own_sources(self._sampler)]
        return generators.global_sources()

    def _shared_state(self) -> randomness.SharedRandomState:
        if not self._is_random:
            return randomness.SharedRandomState([], [])
        sources = self._reseeded()
        if self._has_epoch:
            if self._agreed_in is not session.current():
                self._seeds = self._broadcast("seeds", self._seeds)
                self._agreed_in = session.current()
            pairs = zip(sources, self._seeds, strict=False)
            offset = vars(self).get("seed", 0)  # a script may set it, as on a DistributedSampler
            states = [
                randomness.state_for(each, seed + offset, int(self.epoch)) for each, seed in pairs
            ]
            return randomness.SharedRandomState(sources[: len(states)], states)
        if not self._is_torchs:
            sources += randomness.own_sources(self._sampler)
        states = self._broadcast("states", [source.get_state() for source in sources])
        return randomness.SharedRandomState(sources, states)

    def _broadcast(self, kind: str, own: list[Any]) -> list[Any]:
        running = session.current()
        if self.num_replicas > 1:
            own = running.broadcaster.broadcast((self._topic, kind, len(own)), own)
            running.raise_if_stopped()
        return own
