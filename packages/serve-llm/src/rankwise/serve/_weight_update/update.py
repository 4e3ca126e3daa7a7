"""The engine's side of a push: transferring new weights to the workers while the old ones serve."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import torch

from rankwise.comm import ClosedError, RankwiseError, WorkerGroup
from rankwise.comm.runtime.channels import Address, Peer
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import Place, free_memory
from rankwise.comm.runtime.resharding import ChunkSender, Route, Routes, route
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._models.loaders.weights import WeightSlice
from rankwise.serve._weight_update.backup import (
    ENGINE,
    NO_ROOM_FOR_PARTIAL,
    SharedSlices,
    Slices,
    WeightBackup,
    allocate,
    bytes_in,
    plan_backup,
    receive_slices,
    send_slices,
    share_each,
    usable_memory,
    warn_of_no_room,
)
from rankwise.serve._weight_update.protocol import StartPush
from rankwise.serve._weight_update.receiver import RankNeeds, WeightReceiver


class _Executor(Protocol):
    group: WorkerGroup

    def call_receivers(self, task: str, method: Callable[..., Any], *by_rank: Any) -> list[Any]: ...


class WeightUpdate:
    """Runs on `thread`, so that one update is closed before the next one starts.

    The backup changes only after a whole swap, so a restart at any point before that brings the old
    version back.
    """

    def __init__(
        self,
        source: StartPush | dict[int, SharedSlices] | None,
        executor: _Executor,
        backup: WeightBackup,
        untouched_cache: Sequence[int],
        dtype: str,
        timeout: float,
        thread: SerialExecutor,
        wake: Callable[[], None],
    ) -> None:
        """`source` is the trainers, or the frontend's slices by rank, or else the backup.

        `untouched_cache` has the bytes that each rank's KV cache may yet take on its host.
        """
        self._restores, self._untouched_cache = not isinstance(source, StartPush), untouched_cache
        self.command = source if isinstance(source, StartPush) else StartPush([], [], True)
        self._borrowed = source if isinstance(source, dict) else backup.borrowed
        self._executor, self._backup, self._workers = executor, backup, executor.group.workers
        self._peers = [Peer(rank, f"serving {x.name}") for rank, x in enumerate(self._workers)]
        self._dtype, self._timeout, self._here = dtype, timeout, Place.here()
        self._is_near = [x.place.shares_memory_with(self._here) for x in self._workers]
        self._thread, self._wake = thread, wake
        self._is_closed = False
        self._routes: list[Routes] | None = None
        self._channels = contextlib.ExitStack()
        self._senders: list[ChunkSender] = []
        self._new_backup: list[Slices] | None = None
        self._shared: dict[int, SharedSlices] = {}  # by rank
        self.transferred: Future[None] = thread.submit(self._transfer)
        self.transferred.add_done_callback(lambda _: wake())

    def _transfer(self) -> None:
        names = {part.name for held in self.command.held for part in held}
        restored = [list(self._restored(x.rank)) for x in self._peers]
        needs = self._executor.call_receivers(
            "answer", WeightReceiver.wanted, [names] * len(restored), restored
        )
        self._shared = self._take_retired(needs)
        if keeps_backup := not self._restores and self._make_room(needs):
            self._share_backup(needs)
        else:
            self._shared = {rank: x for rank, x in self._borrowed.items() if self._is_near[rank]}
        self._routes = self._open_routes(needs)
        self._wake()
        while not all(self._executor.call_receivers("answer", WeightReceiver.has_arrived)):
            self._check()
        if keeps_backup:
            self._copy_backup(needs)

    def _restored(self, rank: int) -> Slices:
        if self._borrowed:
            return self._borrowed[rank].slices if rank in self._borrowed else {}
        return self._backup.by_rank[rank] if self._restores else {}

    def _check(self) -> None:
        if self._is_closed:
            raise ClosedError("the push was called off")
        for sender in self._senders:
            sender.check()

    def _bytes(self, slices: Iterable[WeightSlice]) -> int:
        return bytes_in(slices, getattr(torch, self._dtype))

    def _make_room(self, needs: Sequence[RankNeeds]) -> bool:
        """Whether the new weights get a backup."""
        new = sum(self._bytes(x.pushed) for rank, x in enumerate(needs) if not self._is_near[rank])
        reused = sum(self._bytes(each.slices) for each in self._shared.values())
        spare = usable_memory(free_memory() + reused) - sum(
            self._bytes([*own.pushed, *own.others]) + cache
            for own, cache, worker in zip(needs, self._untouched_cache, self._workers, strict=True)
            if worker.place.host == self._here.host
        )
        if self.command.is_partial:
            kept = self._backup.by_rank  # `amend` copies the slices that it lacks
            new += sum(self._bytes(set(x.pushed) - set(kept[i])) for i, x in enumerate(needs))
            if self._backup.is_missing or new > spare:
                raise RankwiseError(NO_ROOM_FOR_PARTIAL)
            return True
        plan = plan_backup(spare, self._backup.bytes, new)
        if plan.drops_old:
            self._backup.drop()
        warn_of_no_room(plan, new - spare)
        return plan.keeps_new

    def _share_backup(self, needs: Sequence[RankNeeds]) -> None:
        """For the ranks that can stage the push in the new backup itself."""
        fresh = {
            rank: own.pushed
            for rank, own in enumerate(needs)
            if own.pushed and self._is_near[rank] and rank not in self._shared
        }
        self._shared |= share_each(fresh, getattr(torch, self._dtype))

    def _take_retired(self, needs: Sequence[RankNeeds]) -> dict[int, SharedSlices]:
        """Frees what doesn't fit. It is never given back: a failed push may still write to it."""
        retired, self._backup.retired = self._backup.retired, {}
        return {
            rank: each
            for rank, each in retired.items()
            if self._is_near[rank] and list(each.slices) == needs[rank].pushed
        }

    def _open_routes(self, needs: Sequence[RankNeeds]) -> list[Routes]:
        places, workers = self.command.places, self._workers
        chunks = route(
            self.command.held,
            [own.parts for own in needs],
            lambda sender, rank: places[sender].shares_memory_with(workers[rank].place),
        )
        senders = [
            {sender: (places[sender], own[rank]) for sender, own in enumerate(chunks) if own[rank]}
            for rank in range(len(workers))
        ]
        backed_up = [self._to_send(rank, own.others) for rank, own in enumerate(needs)]
        addresses = self._executor.call_receivers(
            "make room for new weights",
            functools.partial(
                WeightReceiver.open, engine=self._here, silence_seconds=self._timeout
            ),
            senders,
            list(map(list, backed_up)),
            [self._shared[x].address if x in self._shared else None for x in range(len(workers))],
        )
        for peer, slices, own in zip(self._peers, backed_up, addresses, strict=True):
            if slices:
                self._senders.append(send_slices(slices, self._dtype, peer, own[ENGINE.rank]))
                self._channels.callback(self._senders[-1].close)
        return [
            Routes(
                self._dtype,  # type: ignore[arg-type]
                [
                    Route(rank, peer.name, addresses[rank][sender], own[rank])
                    for rank, peer in enumerate(self._peers)
                    if own[rank]
                ],
            )
            for sender, own in enumerate(chunks)
        ]

    def _to_send(self, rank: int, wanted: Iterable[WeightSlice]) -> Slices:
        """Those of the slices that the engine has, and that the worker can't attach."""
        kept = self._backup.by_rank[rank] | self._restored(rank)
        attached = self._shared[rank].slices if rank in self._shared else {}
        return {each: kept[each] for each in wanted if each in kept and each not in attached}

    def _copy_backup(self, needs: Sequence[RankNeeds]) -> None:
        """From the other workers, so that a trainer sends nothing twice and needs no way here."""
        shared = self._shared
        self._new_backup = [shared[x].slices if x in shared else {} for x in range(len(needs))]
        addresses: dict[int, Address] = {}
        receivers = []
        for peer, worker, own in zip(self._peers, self._workers, needs, strict=True):
            if own.pushed and not self._is_near[peer.rank]:
                slices = allocate(own.pushed, getattr(torch, self._dtype))
                self._new_backup[peer.rank] = slices
                receiver = receive_slices(slices, peer, worker.place, self._timeout)
                self._channels.callback(receiver.close)
                receivers.append(receiver)
                addresses |= receiver.addresses
        back_up = functools.partial(WeightReceiver.back_up, dtype=self._dtype)
        self._executor.call_receivers(
            "answer", back_up, [addresses.get(x.rank) for x in self._peers]
        )
        for receiver in receivers:
            while not receiver.is_complete(PAUSE_SECONDS):
                self._executor.call_receivers("answer", WeightReceiver.check_backup)
                self._check()

    def take_routes(self) -> list[Routes] | None:
        """The routes to send to the training ranks. They are returned only once."""
        if (routes := self._routes) is not None:
            self._routes = None
        return routes

    @property
    def has_arrived(self) -> bool:
        return self.transferred.done() and self.transferred.exception() is None

    @property
    def failure(self) -> Failure | None:
        error = self.transferred.exception() if self.transferred.done() else None
        return None if error is None else Failure("broken", str(error))

    def swap(self) -> None:
        """If this raises, the workers hold parts of two versions."""
        swap = WeightReceiver.swap_some
        while not all(self._executor.call_receivers("swap their weights", swap)):
            pass
        if self._new_backup is None:
            if not self._restores:
                self._backup.drop()
        elif self.command.is_partial:
            self._backup.amend(self._new_backup)
        else:
            self._backup.replace(self._new_backup, self._shared)

    def close(self) -> None:
        self._is_closed = True
        self._thread.submit(self._release)

    def _release(self) -> None:
        self._channels.close()
        self._senders, self._new_backup, self._shared, self._borrowed = [], None, {}, {}
        # It can fail only if a worker is lost, which the watchdog reports.
        self._executor.call_receivers("answer", WeightReceiver.close)
