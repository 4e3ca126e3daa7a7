"""The communicator that carries kept state. It is not torch's group, so it works under any backend,
and the driver can always end its waits."""

import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.comm.runtime.collectives import join
from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.rendezvous import RendezvousInfo, host_store
from rankwise.comm.runtime.tensors import bytes_as_tensor, memory_of
from rankwise.comm.runtime.threads import start_call, wait_for_futures
from rankwise.train._worker.calls import broadcast_from_rank_zero
from rankwise.train._worker.gathering import gather_bytes
from rankwise.train._worker.session import Session

T = TypeVar("T")


def new_bytes(size: int, is_pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):  # or only commits in that mode could write to it
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


class KeepGroup:
    def __init__(self, running: Session, ip: str, timeout: float) -> None:
        """`ip` is where the others reach rank 0. A group of one has no communicator."""
        self.rank, self.size = running.assignment.ranks.world_rank, running.assignment.world_size
        self._communicator: Communicator | None = None
        if self.size == 1:
            return
        store = host_store(ip, timeout) if self.rank == 0 else None
        port = broadcast_from_rank_zero(store.port if store else 0)
        info = RendezvousInfo(ip, port, "keep", self.rank, self.size, "host", timeout)
        # On a thread that can be left behind, since a join waits for a rank that has died.
        joining: Future[Communicator] = start_call("rankwise-keep", join, info)
        while not wait_for_futures([joining], PAUSE_SECONDS):
            running.raise_if_stopped()
        self._communicator = joining.result()
        running.raise_if_stopped()  # an earlier stop did not know this communicator
        self.barrier()  # all are done with the store

    @property
    def communicator(self) -> Communicator:
        assert self._communicator is not None
        return self._communicator

    def barrier(self) -> None:
        if self._communicator:
            self._communicator.barrier()

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Those that pickle as this rank's does are this rank's object."""
        if not self._communicator:
            return [value]
        mine = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        pickles = gather_bytes(mine, self._gathered)
        return [value if each == mine else pickle.loads(each) for each in pickles]

    def _gathered(self, mine: Tensor) -> Tensor:
        whole = new_bytes(self.size * len(mine))
        self.communicator.allgather(mine, whole)
        return whole

    def exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        """Sends and fills tensors of bytes, each given with its peer."""
        sending = [self.communicator.send(t, peer, async_op=True) for peer, t in sends]
        for peer, tensor in receives:
            self.communicator.recv(tensor.shape, tensor.dtype, peer, lambda *_, t=tensor: t)
        for work in filter(None, sending):
            work.wait()

    def exchange_values(self, value: object, peer: int, senders: Sequence[int]) -> list[Any]:
        """Sends `peer` the value, and gives those that the senders sent."""
        mine = bytes_as_tensor(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        sizes = [(each, torch.empty(1, dtype=torch.int64, device="cpu")) for each in senders]
        self.exchange([(peer, torch.tensor([len(mine)], device="cpu"))], sizes)
        theirs = [(each, new_bytes(int(size))) for each, size in sizes]
        self.exchange([(peer, mine)], theirs)
        return [pickle.loads(memory_of(each)) for _, each in theirs]

    def close(self, has_failed: bool) -> None:
        if self._communicator:
            if has_failed:  # or `destroy` would wait for sends that nobody receives
                self._communicator.abort()
            self._communicator.destroy()
