"""Copies a user's DataLoader so that the copy yields only one rank's part."""

import copy
import inspect
from collections.abc import Sized
from typing import Any, NoReturn

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rankwise.train._data.randomness import samplers_in
from rankwise.train._data.rank_sampler import RankSampler
from rankwise.train._data.sampler import ResumableSampler
from rankwise.train._data.shards import DatasetShard

# A subclass that has an `__iter__` of its own must reach its samples through one of these.
_SAMPLER_NAMES = {"__iter__", "_get_iterator", "_index_sampler", "sampler", "batch_sampler"}


def is_sharded(loader: Any) -> bool:
    """An IterableDataset must shard itself, as in Ray Train."""
    outermost = (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
    return isinstance(getattr(loader, "dataset", None), IterableDataset | DatasetShard) or any(
        isinstance(each, DistributedSampler | ResumableSampler)
        for sampler in outermost
        for each in samplers_in(sampler)
    )


def shard_loader(loader: DataLoader[Any], rank: int, world_size: int) -> DataLoader[Any]:
    """A copy keeps the class and every option. It is changed through `vars`, as DataLoader
    forbids setting a sampler later."""
    _check_uses_sampler(loader)
    sharded = copy.copy(loader)
    vars(sharded)["_iterator"] = None  # persistent workers stay with the original
    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    batches: Any = loader.batch_sampler
    is_batched_by_loader = isinstance(batches, BatchSampler) and batches.sampler is loader.sampler
    if batches is None or is_batched_by_loader:
        sampler = RankSampler(loader.sampler, rank, world_size, loader.batch_size or 1, size)
        vars(sharded)["sampler"] = sampler
        if batches is not None:
            vars(sharded)["batch_sampler"] = batches = copy.copy(batches)
            batches.sampler = sampler
    else:
        vars(sharded)["batch_sampler"] = batches = RankSampler(batches, rank, world_size, 1, size)
        vars(sharded)["sampler"] = copy.copy(loader.sampler)
        vars(sharded.sampler)["set_epoch"] = batches.set_epoch  # where scripts look for it
    return sharded


def _check_uses_sampler(loader: object) -> None:
    if not isinstance(loader, DataLoader):
        _refuse(loader, "it is not a DataLoader")
    for name, value in vars(loader).items():
        if name != "_iterator" and isinstance(value, _BaseDataLoaderIter):
            _refuse(loader, f"it has begun to read all samples, through its {name!r}")
    if type(loader).__iter__ is not DataLoader.__iter__:
        subclasses = [each for each in type(loader).__mro__ if each not in DataLoader.__mro__]
        methods = [
            inspect.unwrap(value)
            for each in subclasses
            for name, value in vars(each).items()
            if name not in ("__init__", "__len__") and inspect.isfunction(value)
        ]
        if not any(_SAMPLER_NAMES.intersection(each.__code__.co_names) for each in methods):
            _refuse(loader, "its __iter__ doesn't use its sampler")


def _refuse(loader: object, reason: str) -> NoReturn:
    raise TypeError(
        f"this {type(loader).__name__} can't be sharded across the ranks, as {reason}; make it "
        "give one rank's part, as with a DistributedSampler, and pass add_dist_sampler=False"
    )
