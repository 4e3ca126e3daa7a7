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
from rankwise.comm.runtime.resharding import ChunkReceiver, ChunkSender, Route, Routes, route
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._log import logger
from rankwise.serve._models.loaders.weights import WeightSlice
from rankwise.serve._weight_update.backup import (
    ENGINE,
    Slices,
    WeightBackup,
    allocate,
    plan_backup,
    receive_slices,
    send_slices,
)
from rankwise.serve._weight_update.protocol import StartPush
from rankwise.serve._weight_update.receiver import RankNeeds, WeightReceiver


class _Executor(Protocol):
    group: WorkerGroup

    def call_receivers(self, task: str, method: Callable[..., Any], *by_rank: Any) -> list[Any]: ...


class WeightUpdate:
    """Runs on `thread`, so that one update is closed before the next one starts.

    Without a command, it gives restarted workers the backup. The backup changes only after a whole
    swap, so a restart at any point before that brings the old version back.
    """

    def __init__(
        self,
        command: StartPush | None,
        executor: _Executor,
        backup: WeightBackup,
        dtype: str,
        timeout: float,
        thread: SerialExecutor,
        wake: Callable[[], None],
    ) -> None:
        self._restores = command is None
        self._command = command or StartPush([], [], is_partial=True)
        self._executor, self._backup, self._workers = executor, backup, executor.group.workers
        self._peers = [Peer(rank, f"serving {x.name}") for rank, x in enumerate(self._workers)]
        self._dtype, self._timeout, self._here = dtype, timeout, Place.here()
        self._thread, self._wake = thread, wake
        self._is_closed = False
        self._routes: list[Routes] | None = None
        self._channels = contextlib.ExitStack()
        self._senders: list[ChunkSender] = []
        self._receivers: dict[int, ChunkReceiver] = {}  # by rank
        self._new_backup: list[Slices] | None = None
        self.transferred: Future[None] = thread.submit(self._transfer)
        self.transferred.add_done_callback(lambda _: wake())

    def _transfer(self) -> None:
        names = {part.name for held in self._command.held for part in held}
        restored = [
            list(self._backup.by_rank[x.rank]) if self._restores else [] for x in self._peers
        ]
        needs = self._executor.call_receivers(
            "answer", WeightReceiver.wanted, [names] * len(restored), restored
        )
        keeps_backup = not self._restores and self._make_room(needs)
        self._routes = self._open_routes(needs)
        self._wake()
        while not all(self._executor.call_receivers("answer", WeightReceiver.has_arrived)):
            self._check()
        if keeps_backup:
            self._start_backup(needs)
            # The others are quick, and go on during the swap. These would hold up requests.
            places = {rank: self._workers[rank].place for rank in self._receivers}
            self._await_backup(
                x for x, at in places.items() if not at.shares_memory_with(self._here)
            )

    def _check(self) -> None:
        if self._is_closed:
            raise ClosedError("the push was called off")
        for sender in self._senders:
            sender.check()

    def _bytes(self, slices: Iterable[WeightSlice]) -> int:
        item_bytes: int = getattr(torch, self._dtype).itemsize
        return sum(each.size for each in slices) * item_bytes

    def _make_room(self, needs: Sequence[RankNeeds]) -> bool:
        """Whether the new weights get a backup."""
        new = sum(self._bytes(own.pushed) for own in needs)
        spare = free_memory() - sum(
            self._bytes([*own.pushed, *own.others])
            for own, worker in zip(needs, self._workers, strict=True)
            if worker.place.host == self._here.host
        )
        if self._command.is_partial:
            if self._backup.is_missing or new > spare:
                raise RankwiseError(
                    "a partial push needs the engine's copy of the pushed weights, and its host "
                    "has had no room for that; push the whole model, or free some memory there"
                )
            return True
        plan = plan_backup(spare, self._backup.bytes, new)
        if plan.drops_old:
            self._backup.drop()
        if plan.drops_old or not plan.keeps_new:
            logger.warning(
                "The engine's host lacks %s bytes for a copy of the pushed weights, so a restart "
                "of the workers %s would lose them; free some memory there",
                *(f"{new - spare:,}", "during this push" if plan.keeps_new else "after this push"),
            )
        return plan.keeps_new

    def _open_routes(self, needs: Sequence[RankNeeds]) -> list[Routes]:
        places, workers = self._command.places, self._workers
        chunks = route(
            self._command.held,
            [own.parts for own in needs],
            lambda sender, rank: places[sender].shares_memory_with(workers[rank].place),
        )
        senders = [
            {sender: (places[sender], own[rank]) for sender, own in enumerate(chunks) if own[rank]}
            for rank in range(len(workers))
        ]
        kept = self._backup.by_rank
        backed_up = [
            {each: kept[rank][each] for each in own.others if each in kept[rank]}
            for rank, own in enumerate(needs)
        ]
        addresses = self._executor.call_receivers(
            "make room for new weights",
            functools.partial(
                WeightReceiver.open, engine=self._here, silence_seconds=self._timeout
            ),
            senders,
            list(map(list, backed_up)),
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

    def _start_backup(self, needs: Sequence[RankNeeds]) -> None:
        """From the workers, so that a trainer sends nothing twice and needs no way to this host."""
        self._new_backup = [allocate(own.pushed, getattr(torch, self._dtype)) for own in needs]
        addresses: dict[int, Address] = {}
        for peer, worker, slices in zip(self._peers, self._workers, self._new_backup, strict=True):
            if slices:
                receiver = receive_slices(slices, peer, worker.place, self._timeout)
                self._channels.callback(receiver.close)
                self._receivers[peer.rank] = receiver
                addresses |= receiver.addresses
        back_up = functools.partial(WeightReceiver.back_up, dtype=self._dtype)
        self._executor.call_receivers(
            "answer", back_up, [addresses.get(x.rank) for x in self._peers]
        )

    def _await_backup(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            while not self._receivers[rank].is_complete(PAUSE_SECONDS):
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
        self._await_backup(self._receivers)
        if self._new_backup is not None:
            commit = self._backup.amend if self._command.is_partial else self._backup.replace
            commit(self._new_backup)
        elif not self._restores:
            self._backup.drop()

    def close(self) -> None:
        self._is_closed = True
        self._thread.submit(self._release)

    def _release(self) -> None:
        self._channels.close()
        self._senders, self._receivers, self._new_backup = [], {}, None
        # It can fail only if a worker is lost, which the watchdog reports.
        self._executor.call_receivers("answer", WeightReceiver.close)
