"""A sampler that can be resumed in mid-epoch, by any number of workers."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy

from rankwise.train._worker import session
from rankwise.train._worker.api import get_context


class ResumableSampler:
    """A `batch_sampler` whose ranks, in each step, share the next samples of one global order.

    Call `advance()` after each step, and keep `state_dict()` in the checkpoint. The steps that a
    checkpoint holds then cover each sample of an epoch exactly once. Iterating gives the rest of
    the current `epoch`.
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        """`batch_size` is for one rank. `rank` and `world_size` default to the worker's."""
        self._size = dataset if isinstance(dataset, int) else len(dataset)
        self._batch_size, self._shuffle, self._seed = batch_size, shuffle, seed
        self._rank = get_context().get_world_rank() if rank is None else rank
        self._world_size = get_context().get_world_size() if world_size is None else world_size
        if batch_size < 1 or not 0 <= self._rank < self._world_size <= self._size:
            raise ValueError(
                f"rank {self._rank} of {self._world_size} can't take batches of {batch_size} "
                f"from {self._size} samples"
            )
        # An elastic run may grow just before an epoch's last step.
        self._most_ranks = world_size or session.current().assignment.max_world_size
        self.epoch = 0
        self._position = 0  # how many of the epoch's samples the finished steps cover
        self._handed_out = 0  # steps yielded but not finished, since a loader reads ahead

    def _step_end(self, start: int) -> int:
        """A remainder too small to give every rank a sample joins the epoch's last step."""
        end = start + self._batch_size * self._world_size
        return self._size if self._size - end < self._most_ranks else end

    def _steps(self) -> Iterator[range]:
        start = self._position
        while start < self._size:
            yield range(start, start := self._step_end(start))

    def __len__(self) -> int:
        return sum(1 for _ in self._steps())

    def __iter__(self) -> Iterator[list[int]]:
        if self._handed_out and self._handed_out == len(self) and not self._position:
            raise RuntimeError("an epoch went by without advance(); call it after each step")
        self._handed_out = 0
        # NumPy promises never to change this generator's stream, and checkpoints rely on that.
        generator = numpy.random.RandomState([self._seed % 2**32, self.epoch])
        order = generator.permutation(self._size) if self._shuffle else numpy.arange(self._size)
        for step in list(self._steps()):
            self._handed_out += 1
            yield order[step.start + self._rank : step.stop : self._world_size].tolist()

    def advance(self) -> None:
        """Marks the oldest unfinished step as done."""
        if not self._handed_out:
            raise RuntimeError("advance() was called more often than batches were taken")
        self._handed_out -= 1
        self._position = self._step_end(self._position)
        if self._position == self._size:
            self.epoch, self._position = self.epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank."""
        return {
            "epoch": self.epoch,
            "position": self._position,
            "size": self._size,
            "shuffle": self._shuffle,
            "seed": self._seed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("size", "shuffle", "seed"):
            if state[name] != (own := self.state_dict()[name]):
                raise ValueError(f"the sampler was saved with {name} {state[name]}, not {own}")
        self.epoch, self._position, self._handed_out = state["epoch"], state["position"], 0
