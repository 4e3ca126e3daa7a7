"""Making a model and a data loader data-parallel."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from rankwise.train._backends.torch_group import get_device
from rankwise.train._data.sampler import ResumableSampler
from rankwise.train._data.shards import DatasetShard
from rankwise.train._worker import session

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
)


def prepare_model(
    model: nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> nn.Module:
    """Moves the model to this worker's device, and applies "ddp" or "fsdp" (FSDP2).

    As in Ray Train, a run that can only have one worker gets its model back unwrapped.
    """
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise ValueError(f"parallel_strategy must be ddp, fsdp or None, not {parallel_strategy!r}")
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if move_to_device:
        model = model.to(device)
    seat, options = session.current().seat, parallel_strategy_kwargs or {}
    if parallel_strategy is None or seat.max_world_size == 1:
        return model
    if parallel_strategy == "ddp":
        placement: dict[str, Any] = {"device_ids": [device]} if device.type == "cuda" else {}
        return nn.parallel.DistributedDataParallel(model, **placement | options)

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # FSDP2, unlike DDP, trusts the ranks to have made the same weights.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            torch.distributed.broadcast(tensor.detach(), 0)
    options = {
        "mesh": options.get("mesh") or init_device_mesh(device.type, (seat.world_size,))
    } | options
    for block in (*_blocks(model), model):
        fully_shard(block, **options)
    return model


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists, as a transformer's layers are."""
    for child in module.children():
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and is_callable:
            yield child
        else:
            yield from _blocks(child)


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> Any:
    """Gives this rank its part of each epoch, on its device; `auto_transfer` doesn't block."""
    seat, device = session.current().seat, get_device()
    if add_dist_sampler and seat.max_world_size > 1 and not _is_shared_out(data_loader):
        data_loader = _shared_out(data_loader, seat.ranks.world_rank, seat.world_size)
    if move_to_device and device.type != "cpu":
        return _OnDevice(data_loader, device, auto_transfer)
    return data_loader


def _is_shared_out(loader: DataLoader[Any]) -> bool:
    """An IterableDataset is left to share itself out, as in Ray Train."""
    samplers = (
        loader.sampler,
        loader.batch_sampler,
        getattr(loader.batch_sampler, "sampler", None),
    )
    return isinstance(loader.dataset, IterableDataset | DatasetShard) or any(
        isinstance(sampler, DistributedSampler | ResumableSampler) for sampler in samplers
    )


def _shared_out(loader: DataLoader[Any], rank: int, world_size: int) -> DataLoader[Any]:
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    if loader.batch_size is None and loader.batch_sampler is not None:
        batches = _EveryNth(loader.batch_sampler, rank, world_size)
        shared = DataLoader(loader.dataset, batch_sampler=batches, **options)
        vars(shared.sampler)["set_epoch"] = batches.set_epoch  # where scripts look for it
        return shared
    given: Any = loader.sampler
    shuffles = type(given) is RandomSampler and not (given.replacement or given._num_samples)
    sampler: Any = _EveryNth(given, rank, world_size)
    if shuffles or type(given) is SequentialSampler:
        sampler = DistributedSampler(loader.dataset, world_size, rank, shuffle=shuffles)
    return DataLoader(
        loader.dataset, loader.batch_size, sampler=sampler, drop_last=loader.drop_last, **options
    )


class _EveryNth:
    """A rank's part of a user's own sampler. As with DistributedSampler, a few items repeat so
    that all ranks take equally many steps."""

    def __init__(self, sampler: Any, rank: int, world_size: int) -> None:
        self._sampler, self._rank, self._world_size = sampler, rank, world_size
        self._epoch = 0

    def __len__(self) -> int:
        return -(-len(self._sampler) // self._world_size)

    def __iter__(self) -> Iterator[Any]:
        with _same_draws_on_every_rank(self._epoch):
            items = itertools.cycle(list(self._sampler))
        self._epoch += 1
        return itertools.islice(items, self._rank, len(self) * self._world_size, self._world_size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)


@contextlib.contextmanager
def _same_draws_on_every_rank(seed: int) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(seed)
        numpy.random.seed(seed)
        random.seed(seed)
        yield


class _OnDevice:
    def __init__(self, loader: DataLoader[Any], device: torch.device, non_blocking: bool) -> None:
        self._loader, self._device, self._non_blocking = loader, device, non_blocking

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, non_blocking=self._non_blocking)

        return (_pytree.tree_map_only(torch.Tensor, move, batch) for batch in self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
