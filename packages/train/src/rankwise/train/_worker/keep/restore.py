"""Loads the commit that the ranks hold between them into the kept objects of every rank.

It only reads what is held, so a failure in the middle loses no more than the dead rank had.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.comm.runtime.resharding import Part, route, sizes, volume, within
from rankwise.comm.runtime.tensors import bytes_as_tensor
from rankwise.train._errors import logger
from rankwise.train._worker.keep import capture
from rankwise.train._worker.keep.capture import SKELETON, Key, Skeleton, Stateful
from rankwise.train._worker.keep.digests import parameters_of
from rankwise.train._worker.keep.group import KeepGroup, new_bytes
from rankwise.train._worker.keep.memory import Commit, memory
from rankwise.train._worker.keep.randomness import GENERATORS


def restore(group: KeepGroup, nodes: list[str], objects: Mapping[str, Stateful]) -> None:
    commit = _spread_commit(group)
    shards = _ShardReader(group, nodes)
    old_size = len(commit.small)
    owner = group.rank if group.rank < old_size else 0
    own = {key: bytes_as_tensor(data) for key, data in commit.small[owner].items()}
    plain = {key: part for key, part in shards.parts_of(owner).items() if _is_plain(key, part)}
    own |= shards.read(plain)
    stored = commit.shared | own

    names = {name for name, _ in stored}
    if names != objects.keys():
        was, now = (sorted(each - {GENERATORS}) for each in (names, set(objects)))
        raise ValueError(f"train.keep had {was} before the failure, and now has {now}")
    if group.rank == 0 and old_size != group.size:
        _warn_of_own_state({name for name, _ in own} - {GENERATORS}, old_size, group.size)

    skeletons = {name: Skeleton(stored[name, SKELETON]) for name in objects}
    dtensors = _empty_dtensors(skeletons, objects)
    stored |= shards.read({key: capture.shard_part(key, each) for key, each in dtensors.items()})
    # A rank that the run didn't have keeps its own seed, unless the ranks drew the same numbers.
    drew_alike = old_size > 1 and (GENERATORS, SKELETON) not in own
    for name, kept in objects.items():
        if name != GENERATORS or owner == group.rank or drew_alike:
            _load(name, kept, skeletons[name], stored, dtensors)


def _is_plain(key: Key, part: Part) -> bool:
    return part.name.startswith(f"{key} of rank")


def _warn_of_own_state(names: set[str], old_size: int, size: int) -> None:
    if names:
        logger.warning(
            "the state of %s differs between ranks, and the run went from %d workers to %d. Each "
            "rank gets that of its number, and a new one rank 0's. That suits running statistics; "
            "keep state that the ranks divide among themselves as DTensors",
            ", ".join(sorted(names)),
            old_size,
            size,
        )


def _spread_commit(group: KeepGroup) -> Commit:
    """Gives the ranks that lack it the part that every rank holds."""
    commit = memory.held.commit
    holders = group.gather(commit is not None)
    if commit and all(holders):
        return commit
    root = holders.index(True)
    header = None
    if commit and group.rank == root:
        header = commit.info, commit.small, {k: len(each) for k, each in commit.shared.items()}
    header = group.gather(header)[root]
    assert header is not None
    info, small, lengths = header
    if commit is None:
        buffers = {key: new_bytes(size) for key, size in lengths.items()}
    elif group.rank == root:
        buffers = commit.shared
    else:  # a broadcast that fails leaves its buffer undefined
        scratch = new_bytes(max(lengths.values(), default=0))
        buffers = {key: scratch[:size] for key, size in lengths.items()}
    for buffer in buffers.values():
        group.communicator.broadcast(buffer, root)
    if commit is None:
        with memory.writing() as held:
            commit = held.commit = Commit(info, buffers, small)
    return commit


class _ShardReader:
    """Reads boxes from the shards that the ranks hold, however those were cut."""

    def __init__(self, group: KeepGroup, nodes: list[str]) -> None:
        self._group, self._nodes = group, nodes
        held = {owner: each for (_, owner), each in memory.held.shards.items()}
        self._tensors = [each.tensors[key] for each in held.values() for key in each.parts]
        self._by_rank = group.gather({owner: each.parts for owner, each in held.items()})

    def parts_of(self, owner: int) -> dict[Key, Part]:
        return next((each[owner] for each in self._by_rank if owner in each), {})

    def read(self, parts: Mapping[Key, Part]) -> dict[Key, Tensor]:
        """Every rank calls it, with the parts that it wants."""
        rank, wanted = self._group.rank, list(parts.values())
        held = [[p for each in own.values() for p in each.values()] for own in self._by_rank]
        routes = route(held, self._group.gather(wanted), self._is_near)
        results = [new_bytes(volume(part.box)) for part in wanted]

        def source(index: int, box: Any) -> Tensor:
            outer = held[rank][index].box
            return self._tensors[index].view(sizes(outer))[within(box, outer)]

        sends = [
            (peer, source(chunk.held, chunk.box))
            for peer, chunks in enumerate(routes[rank])
            for chunk in (chunks if peer != rank else ())
        ]
        receives, lacking = [], sum(map(len, results))
        for peer, by_receiver in enumerate(routes):
            for chunk in by_receiver[rank]:
                outer = wanted[chunk.wanted].box
                target = results[chunk.wanted].view(sizes(outer))[within(chunk.box, outer)]
                lacking -= target.numel()
                if peer == rank:
                    target.copy_(source(chunk.held, chunk.box))
                else:
                    receives.append((peer, target))
        self._group.exchange(sends, receives)
        if lacking:
            raise RuntimeError(
                f"the kept shards don't make up what rank {rank} holds now; the DTensors' meshes "
                "may change in size between attempts, but not in their first rank"
            )
        return dict(zip(parts, results, strict=True))

    def _is_near(self, sender: int, receiver: int) -> bool:
        return self._nodes[sender] == self._nodes[receiver]


def _empty_dtensors(
    skeletons: Mapping[str, Skeleton], objects: Mapping[str, Stateful]
) -> dict[Key, Tensor]:
    specs = {
        (name, number): spec
        for name, skeleton in skeletons.items()
        for number, spec in enumerate(skeleton.specs)
        if spec.placements is not None
    }
    if not specs:
        return {}
    live: list[Any] = [*capture.capture(objects).sharded.values()]
    live += [p for each in objects.values() for p in parameters_of(each) if capture.is_dtensor(p)]
    meshes = list({each.device_mesh for each in live})
    return {key: capture.empty_tensor(spec, spec.device, meshes) for key, spec in specs.items()}


def _load(
    name: str,
    kept: Stateful,
    skeleton: Skeleton,
    stored: Mapping[Key, Tensor],
    dtensors: dict[Key, Tensor],
) -> None:
    # These two move what they load, so it needn't be on the device twice.
    moves = isinstance(kept, nn.Module | torch.optim.Optimizer)

    @functools.cache  # tied weights stay one tensor
    def tensor_at(number: int) -> Tensor:
        """A copy: an object may go on to use what it loads, as an optimiser does."""
        spec = skeleton.specs[number]
        if (tensor := dtensors.pop((name, number), None)) is None:
            tensor = capture.empty_tensor(spec, "cpu" if moves else spec.device, [])
        return capture.filled(tensor, spec, stored[name, number])

    try:
        kept.load_state_dict(skeleton.fill(tensor_at))
    except Exception as error:
        error.add_note(f"train.keep was loading the kept state of {name}")
        raise
