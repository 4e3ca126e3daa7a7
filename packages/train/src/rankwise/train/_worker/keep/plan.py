"""Who keeps what, and which commit a run goes back to. Pure functions."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from rankwise.train._worker.keep.capture import Key

# Up to this much of a rank's own state goes to every rank, so that any one survivor is enough.
SMALL_BYTES = 256 * 1024


class CommitId(NamedTuple):
    serial: int  # counts on across attempts, whatever `step` is set to
    attempt: str


class CommitInfo(NamedTuple):
    id: CommitId
    step: int
    rounds: int  # how many rounds of reports belong to its steps
    owners: frozenset[int]  # the ranks that had shards


class Inventory(NamedTuple):
    """What one process holds."""

    commit: CommitInfo | None
    shards: frozenset[tuple[CommitId, int]]  # with the rank whose they were
    flaw: str | None = None  # why no copy of the commit can be trusted


def newest_whole(inventories: Collection[Inventory]) -> CommitInfo | None:
    if any(inventory.flaw for inventory in inventories):
        return None
    shards = {each for inventory in inventories for each in inventory.shards}
    commits = [each.commit for each in inventories if each.commit is not None]
    whole = [c for c in commits if all((c.id, owner) in shards for owner in c.owners)]
    return max(whole, key=lambda commit: (commit.id, commit.rounds), default=None)


def lacking(commit: CommitInfo, inventories: Collection[Inventory]) -> Inventory:
    """The pieces of the commit that none of these holds."""
    is_held = any(each.commit and each.commit.id == commit.id for each in inventories)
    shards = frozenset((commit.id, owner) for owner in commit.owners)
    return Inventory(
        None if is_held else commit, shards.difference(*(i.shards for i in inventories))
    )


def backup_ranks(nodes: Sequence[str]) -> list[int]:
    """For each rank, the one that keeps a copy of its shards: on another node, if there is one."""
    by_node = collections.defaultdict(list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    largest, *rest = sorted(by_node.values(), key=len, reverse=True)
    others = [rank for ranks in rest for rank in ranks]
    order, backups = largest + others, [0] * len(nodes)
    for place, rank in enumerate(order):
        if not others:
            backups[rank] = order[(place + 1) % len(order)]
        elif place < len(largest) > len(others):  # too many for each to have its own
            backups[rank] = others[place % len(others)]
        else:
            backups[rank] = order[(place + len(largest)) % len(order)]
    return backups


def own_keys(
    mine: Mapping[Key, int | None], by_rank: Sequence[Mapping[Key, int | None]]
) -> set[Key]:
    """The keys whose digest is not the same on all ranks. None is like no other digest."""
    own = {key for key, digest in mine.items() if digest is None}
    for theirs in by_rank:
        if theirs != mine:
            own.update(key for key, digest in mine.items() if theirs.get(key) != digest)
    return own


def small_keys(sizes: Mapping[Key, int]) -> list[Key]:
    """The smallest that fit into SMALL_BYTES together."""
    room, chosen = SMALL_BYTES, []
    for key in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[key]) < 0:
            break
        chosen.append(key)
    return chosen
