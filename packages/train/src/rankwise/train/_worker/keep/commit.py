"""One commit, in an order that leaves a whole one behind wherever a failure strikes:

1. The ranks compare digests, to learn what is the same on all and what is each one's own.
2. Each writes its shards beside those of the last commit, and sends them to its backup.
3. They gather the small things. A rank that gets past this knows that all shards are in place.
4. Each overwrites its copy of the shared state, which counts as missing meanwhile.
5. A barrier, so that once `commit` returns on one rank, every rank holds that commit.
"""

import contextlib
from collections.abc import Collection, Mapping

from torch import Tensor

from rankwise.comm import ClosedError, CollectiveMismatchError, PeerLostError
from rankwise.comm.runtime.resharding import Part
from rankwise.comm.runtime.tensors import copy_for_later, memory_of
from rankwise.train._worker.keep import plan
from rankwise.train._worker.keep.capture import CapturedState, Key, shard_part
from rankwise.train._worker.keep.digests import digests_of, full_digest
from rankwise.train._worker.keep.frozen import FrozenParameters
from rankwise.train._worker.keep.group import KeepGroup, new_bytes
from rankwise.train._worker.keep.memory import Commit, OwnShards, memory
from rankwise.train._worker.keep.plan import CommitId, CommitInfo

# An attempt's commits number 1, 8, 64 and so on copy all bytes, and compare all between the ranks.
_THOROUGH_FACTOR = 8


def own_part(owner: int, key: Key, size: int) -> Part:
    """A plain tensor that differs between ranks is, for each, a whole of its own."""
    return Part(f"{key} of rank {owner}", ((0, size),))


class Committer:
    """Lives for one attempt."""

    def __init__(
        self,
        group: KeepGroup,
        attempt: str,
        nodes: list[str],
        last: CommitId | None,
        frozen: FrozenParameters,
    ) -> None:
        self._group, self._attempt, self._last = group, attempt, last
        backups = plan.backup_ranks(nodes)
        self._backup = backups[group.rank]
        self._backed_up = [r for r, b in enumerate(backups) if b == group.rank != r]
        self._frozen = frozen
        self._own: set[Key] = set()  # once a tensor has differed, a sample is no proof
        self._parts: dict[Key, tuple[object, Part]] = {}
        self._count, self._next_thorough = 0, 1

    def commit(self, state: CapturedState, step: int, rounds: int) -> None:
        try:
            self._commit(state, step, rounds)
        except BaseException:
            self._frozen.forget()
            raise

    def _commit(self, state: CapturedState, step: int, rounds: int) -> None:
        new = CommitId(self._last.serial + 1 if self._last else 0, self._attempt)
        digests = digests_of(state.tensors)
        unchanged = self._frozen.unchanged(state, digests)
        self._count += 1
        if is_thorough := self._count == self._next_thorough:
            self._next_thorough *= _THOROUGH_FACTOR
            unchanged = set()
        has_shards, small_keys = self._compare(state, digests, step, is_thorough)

        large = self._own.intersection(state.tensors).difference(small_keys)
        shards = self._write_shards(new, state, large, unchanged) if has_shards else None
        small = {key: _bytes_of(state.tensors[key]) for key in small_keys}
        by_rank = self._group.gather((small, bool(large)))

        owners = frozenset(rank for rank, (_, is_owner) in enumerate(by_rank) if is_owner)
        sources = {key: each for key, each in state.tensors.items() if key not in self._own}
        with memory.writing() as held:
            before = held.commit.shared if held.commit else {}
            held.commit = None
            shared = _copies(sources, before, unchanged & before.keys(), before)
            copies = shared | (shards.tensors if shards else {})
            memory.verify = self._frozen.verifier(copies) if unchanged else None
            info = CommitInfo(new, step, rounds, owners)
            held.commit = Commit(info, shared, [each for each, _ in by_rank])
        self._last = new
        # If a peer fails now, this rank's commit still stands, and its next collective raises.
        with contextlib.suppress(PeerLostError, ClosedError):
            self._group.barrier()

    def _compare(
        self, state: CapturedState, digests: dict[Key, int], step: int, is_thorough: bool
    ) -> tuple[bool, list[Key]]:
        """Updates `_own`. Gives whether any rank may have shards, and this rank's small keys."""
        self._own.update(state.sharded)
        compared: dict[Key, int | None] = {**digests, **dict.fromkeys(self._own & digests.keys())}
        if is_thorough and self._group.size > 1:
            for key in digests.keys() - self._own:
                compared[key] = digests[key] + (full_digest(state.tensors[key]) << 32)
        sizes = {key: state.tensors[key].nbytes for key in digests.keys() - state.sharded.keys()}
        by_rank = self._group.gather((step, compared))
        for rank, (theirs, _) in enumerate(by_rank):
            if theirs != step:
                raise CollectiveMismatchError(
                    f"rank {self._group.rank} commits step {step}, and rank {rank} step {theirs}; "
                    "every rank must set state.step alike, and commit equally often"
                )
        self._own |= plan.own_keys(compared, [each for _, each in by_rank])
        own = {key: sizes[key] for key in sorted(self._own & sizes.keys())}
        small = plan.small_keys(own)
        return any(self._group.gather(bool(state.sharded) or len(small) < len(own))), small

    def _write_shards(
        self, new: CommitId, state: CapturedState, keys: set[Key], unchanged: set[Key]
    ) -> OwnShards:
        rank, empty = self._group.rank, OwnShards({}, {})
        with memory.writing() as held:
            older = {o: each for (id_, o), each in held.shards.items() if id_ != self._last}
            held.shards = {key: each for key, each in held.shards.items() if key[0] == self._last}
            last = {owner: each for (_, owner), each in held.shards.items()}

        def spares(owner: int) -> dict[Key, Tensor]:
            """The commit before the last lends its memory, unless the last shares it."""
            kept = last.get(owner, empty).tensors
            return {
                k: t for k, t in older.get(owner, empty).tensors.items() if kept.get(k) is not t
            }

        sources = {key: each for key, each in state.tensors.items() if key in keys}
        same = unchanged & last.get(rank, empty).tensors.keys()
        tensors = _copies(sources, last.get(rank, empty).tensors, same, spares(rank))
        written = {rank: OwnShards({key: self._part(state, key) for key in sources}, tensors)}

        if self._group.size > 1:
            changed = {key: len(each) for key, each in tensors.items() if key not in same}
            header = (written[rank].parts, changed)
            headers = self._group.exchange_values(header, self._backup, self._backed_up)
            receives = []
            for owner, (parts, sizes) in zip(self._backed_up, headers, strict=True):
                free = spares(owner)
                fresh = {key: _room(free.get(key), size, False) for key, size in sizes.items()}
                both = last.get(owner, empty).tensors | fresh
                written[owner] = OwnShards(parts, {key: both[key] for key in parts})
                receives += [(owner, each) for each in fresh.values()]
            self._group.exchange([(self._backup, tensors[key]) for key in changed], receives)
        with memory.writing() as held:
            held.shards |= {(new, owner): each for owner, each in written.items()}
        return written[rank]

    def _part(self, state: CapturedState, key: Key) -> Part:
        if (tensor := state.sharded.get(key)) is None:
            return own_part(self._group.rank, key, state.tensors[key].nbytes)
        layout = (tensor.shape, tensor.dtype, tensor.placements, tensor.device_mesh)
        if key not in self._parts or self._parts[key][0] != layout:  # it is slow to work out
            self._parts[key] = layout, shard_part(key, tensor)
        return self._parts[key][1]


def _bytes_of(tensor: Tensor) -> bytes:
    on_host = tensor.cpu()
    return bytes(memory_of(on_host))


def _room(spare: Tensor | None, size: int, is_pinned: bool) -> Tensor:
    """Used memory is several times faster to write than new."""
    return spare if spare is not None and len(spare) == size else new_bytes(size, is_pinned)


def _copies(
    sources: Mapping[Key, Tensor],
    last: Mapping[Key, Tensor],
    unchanged: Collection[Key],
    spares: Mapping[Key, Tensor],
) -> dict[Key, Tensor]:
    copies = {}
    for key, source in sources.items():
        if key in unchanged:
            copies[key] = last[key]
        else:
            copies[key] = _room(spares.get(key), source.nbytes, source.is_cuda)
            copy_for_later(copies[key], source)
    return copies
