"""The driver's side of `train.keep`: it picks the commit that the next attempt begins from."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.channels import Peer, Writer, open_reader, open_writer
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.threads import gather, start_call, wait_for_futures
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._controller.stalls import answered
from rankwise.train._errors import logger
from rankwise.train._worker.keep import plan, service
from rankwise.train._worker.keep.memory import Holdings
from rankwise.train._worker.keep.plan import CommitInfo, Inventory

_ANSWER_SECONDS = 5.0


class _MemoryClient:
    """Calls a worker's memory even while its ordinary calls are stuck."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._peer, here = Peer(worker.rank, worker.name), Place.here()
        self._reader = open_reader(self._peer, here, worker.place)
        self._address = worker.execute_async(service.open_channels, here, self._reader.address)
        self._writer: Writer | None = None

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        if self._writer is None:
            if not wait_for_futures([self._address], seconds):
                raise TimeoutError
            self._writer = open_writer(self._peer, self._address.result())
        self._writer.send((function, *args), seconds)
        return self._reader.recv(seconds)

    def close(self) -> None:
        self._reader.close()
        if self._writer is not None:
            self._writer.close()


class KeepCoordinator:
    """It does nothing until a rank has committed."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.is_in_use = False
        self._clients: dict[WorkerHandle, _MemoryClient] = {}
        self._rescued = Holdings()  # from workers that were replaced while they lived

    def connect(self, survivors: Collection[WorkerHandle]) -> None:
        """Call at the start of a recovery, while the survivors still answer."""
        self._disconnect(self._clients.keys() - set(survivors))
        for worker in set(survivors) - self._clients.keys() if self.is_in_use else ():
            self._clients[worker] = _MemoryClient(worker)

    def rescue(self, leaving: Collection[WorkerHandle]) -> None:
        """Copies to the driver what would be lost with these workers."""
        if self._clients.keys().isdisjoint(leaving):
            return
        inventories = self._survey()
        flaws = (each.flaw for each in inventories.values() if each.flaw)
        self._rescued.flaw = next(flaws, self._rescued.flaw)
        staying = [each for worker, each in inventories.items() if worker not in leaving]
        if commit := plan.newest_whole([*inventories.values(), self._rescued.inventory]):
            self._rescued = self._rescued.only(plan.lacking(commit, []))
            for worker in inventories.keys() & set(leaving):
                wanted = plan.lacking(commit, [*staying, self._rescued.inventory])
                with contextlib.suppress(RankwiseError, TimeoutError):
                    pieces = self._clients[worker].call(self._timeout, service.export, wanted)
                    self._rescued.add(pieces)
        self._disconnect(self._clients.keys() & set(leaving))

    def _survey(self) -> dict[WorkerHandle, Inventory]:
        """What the workers hold, bar those that are dead or frozen."""

        def ask(client: _MemoryClient) -> Any:
            client.call(_ANSWER_SECONDS, int)
            return client.call(self._timeout, service.seal)  # it may wait for a long copy

        asked = {w: start_call("rankwise-keep", ask, c) for w, c in self._clients.items()}
        wait_for_futures(asked.values(), None)  # each call has its deadline
        inventories = {w: each for w, answer in asked.items() if (each := answered(answer))}
        self._disconnect(asked.keys() - inventories.keys())
        return inventories

    def prepare(self, workers: Sequence[WorkerHandle]) -> CommitInfo | None:
        """Leaves the workers with the newest whole commit between them, and gives it."""
        if not self.is_in_use:
            return None
        inventories = gather([worker.execute_async(service.seal) for worker in workers])
        everything = [*inventories, self._rescued.inventory]
        commit = plan.newest_whole(everything)
        self.is_in_use = commit is not None
        for flaw in {each.flaw for each in everything if each.flaw}:
            logger.warning("%s", flaw)
        handed = self._rescued.only(plan.lacking(commit, inventories)) if commit else Holdings()
        shares = [Holdings(None if rank else handed.commit) for rank in range(len(workers))]
        for (id_, owner), shards in handed.shards.items():
            shares[owner % len(workers)].shards[id_, owner] = shards
        calls = zip(workers, shares, strict=True)
        gather([worker.execute_async(service.reopen, commit, share) for worker, share in calls])
        if commit is None:
            self.drop_rescued()
        return commit

    def drop_rescued(self) -> None:
        """Call once the running workers hold a commit of their own."""
        self._rescued = Holdings()

    def _disconnect(self, workers: Collection[WorkerHandle]) -> None:
        for worker in workers:
            self._clients.pop(worker).close()

    def close(self) -> None:
        self._disconnect(list(self._clients))
