"""The ranks' first exchange, through a torch Store. The store is polled, so every wait can end."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from rankwise.comm._errors import (
    CollectiveMismatchError,
    CollectiveTimeoutError,
    PeerLostError,
    RankwiseError,
    SetupError,
    name_ranks,
)
from rankwise.comm.runtime.failures import Deadline, Failure
from rankwise.comm.runtime.platform import Place, Process
from rankwise.comm.runtime.rendezvous.rows import StoreRows
from rankwise.comm.runtime.rendezvous.stores import await_store, call_store
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.comm.runtime.version import FIRST_RELEASE, HOSTNAME, VERSION, describe_mismatch

T = TypeVar("T")

# The first pause grows with the group, so that the store is polled no faster by more ranks.
_FIRST_POLL_SECONDS_FOR_EACH_RANK = 0.0002
_LIVENESS_SECONDS = 0.5  # between looks at the processes of this host's other ranks
_FAILURE = "failure"

# When a communicator is split: lists the ranks that it knows will never join, the likeliest cause
# first.
LostRanks = Callable[[], Sequence[int]]


class Member(msgspec.Struct, frozen=True, array_like=True):
    place: Place
    process: Process
    backend: str
    world_size: int
    gpu_id: str | None
    # Every version looks for these two at this position, so new fields go after them.
    version: str | None = VERSION
    hostname: str = HOSTNAME


class Rendezvous:
    """Values in the store are msgpack, never pickles: a TCPStore lets anyone write."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        me: Member,
        timeout: float,
        gone: LostRanks | None = None,
    ) -> None:
        self._gone = gone or tuple
        # Set once the peers watch the communicator for failures, and no longer poll the store.
        self.on_give_up: Callable[[BaseException], None] | None = None
        self.rank, self.world_size, self.timeout = rank, me.world_size, timeout
        self.members: list[Member] = []
        # Groups can follow each other on one store, because each rank counts its own.
        counter = f"rankwise/groups/{rank}"
        earlier = call_store(timeout, store.add, counter, 0)
        self.store = dist.PrefixStore(f"rankwise/{earlier + 1}", store)

        def withdraw() -> None:
            """Undoes this attempt, so that a retry meets the ranks that missed it."""
            StoreRows(self.store, "member", self.world_size).withdraw(rank)
            store.set(counter, str(earlier))

        try:
            call_store(timeout, store.add, counter, 1)
            rows = self.gather("member", me, list[Any])
        except BaseException as error:
            if gone is None:
                _best_effort(withdraw)
            else:  # a subgroup has no next attempt, and its ranks would blame this one
                self.give_up(error)
            raise
        # After a mismatch this rank doesn't withdraw: the others must read its version too.
        self.members = self._decode_members(rows)
        for peer, member in enumerate(self.members):
            if (member.backend, member.world_size) != (me.backend, me.world_size):
                raise CollectiveMismatchError(
                    f"the ranks disagree: rank {rank} asked for {me.backend!r} with world size "
                    f"{me.world_size}, and rank {peer} for {member.backend!r} with "
                    f"{member.world_size}. Give every rank the same arguments"
                )

    def _decode_members(self, rows: list[list[Any]]) -> list[Member]:
        """Checks each rank's version before it reads the rest of that rank's row."""
        for rank, row in enumerate(rows):
            version, hostname = row[5:7] or (FIRST_RELEASE, row[0][3])  # 0.1.0 sent only its IP
            if mismatch := describe_mismatch(f"rank {rank}", hostname, version):
                # The first release reads only this key, and would otherwise wait for its timeout.
                notice = msgspec.msgpack.encode(["Verdict", "mismatch", mismatch, []])
                _best_effort(self.store.set, "verdict", notice)
                self.give_up(error := SetupError(mismatch))  # for a rank that has no version
                raise error
        return msgspec.convert(rows, list[Member])

    def gather(self, name: str, value: object, kind: type[T], grace: float = 0.0) -> list[T]:
        """Every rank's value under `name`.

        If a missing rank may itself be waiting for another, `grace` lets it time out first, and
        name the one at fault.
        """
        rows, thread = (
            StoreRows(self.store, name, self.world_size),
            SerialExecutor("rankwise-store"),
        )

        def ask(call: Callable[..., Any], *args: object) -> Any:
            return await_store(self.timeout, thread.submit(call, *args))

        try:
            ask(rows.put, self.rank, msgspec.msgpack.encode(value))
            values = self._await(rows, ask, grace)
        except dist.DistError as error:
            raise RankwiseError(
                f"rank {self.rank} lost the store while the group formed ({error}); "
                "check on the process that hosts it"
            ) from error
        finally:
            thread.stop()
        return [msgspec.msgpack.decode(value, type=kind) for value in values]

    def give_up(self, error: BaseException) -> None:
        """Tells the ranks that wait for this one why it has failed."""
        if self.on_give_up is not None:
            self.on_give_up(error)
        failure = msgspec.msgpack.encode(Failure.for_peers(error, self.rank))
        _best_effort(self.store.compare_set, _FAILURE, "", failure)

    def _await(self, rows: StoreRows, ask: Callable[..., Any], grace: float) -> list[bytes]:
        deadline, liveness = Deadline(self.timeout + grace), Deadline(_LIVENESS_SECONDS)
        pause = _FIRST_POLL_SECONDS_FOR_EACH_RANK * self.world_size
        while True:
            dead, is_last = list(self._gone()), deadline.passed()
            if is_last or liveness.passed():
                dead, liveness = self._dead_ranks() + dead, Deadline(_LIVENESS_SECONDS)
            polled: tuple[bytes | None, list[bytes] | None] = ask(self._poll, rows)
            failure, values = polled
            if values is not None:
                return values
            if failure:
                raise msgspec.msgpack.decode(failure, type=Failure).error()
            if dead and (missing := ask(rows.missing, dead)):
                lost = min(missing, key=dead.index)
                raise PeerLostError(
                    f"rank {lost} died or gave up while the group formed; "
                    "look for the cause in its output",
                    lost,
                )
            if is_last and (missing := ask(rows.missing, range(self.world_size))):
                raise CollectiveTimeoutError(
                    f"rank {self.rank} waited {self.timeout:g} s for {name_ranks(missing)} to "
                    "join the group; check that they started, or raise `timeout`",
                    missing,
                )
            time.sleep(min(pause, deadline.pause()))
            pause *= 1.3

    def _poll(self, rows: StoreRows) -> tuple[bytes | None, list[bytes] | None]:
        """The failure that any rank has stored, and the values if they are complete."""
        failure = self.store.get(_FAILURE) if self.store.check([_FAILURE]) else None
        # Read second, so that a rank that set its key and then failed doesn't count as missing.
        return failure, rows.poll()

    def _dead_ranks(self) -> list[int]:
        return [
            rank
            for rank, member in enumerate(self.members)
            if member.place.host == self.members[self.rank].place.host
            and not member.process.is_alive()
        ]

    def nodes(self) -> list[list[int]]:
        """The ranks of each node, nodes in order of first appearance."""
        nodes: dict[tuple[str, str | None], list[int]] = {}
        for rank, member in enumerate(self.members):
            nodes.setdefault((member.place.host, member.place.label), []).append(rank)
        return list(nodes.values())


def _best_effort(call: Callable[..., object], *args: object) -> None:
    """A store call during error handling, when the store itself may be what failed."""
    with contextlib.suppress(RuntimeError, CollectiveTimeoutError):
        call_store(0, call, *args)
