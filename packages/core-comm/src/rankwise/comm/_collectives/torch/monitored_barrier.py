"""A barrier in which rank 0 names the ranks that don't come.

The errors begin with Gloo's words, which scripts and torch's own tests look for.
"""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from rankwise.comm._collectives.torch.errors import TorchCollectiveTimeoutError, TorchPeerLostError
from rankwise.comm._collectives.torch.point_to_point import Mailbox
from rankwise.comm.runtime.platform import now

_LABEL = (1, 0)


def allow_for(kind: type[Any]) -> None:
    """`torch.distributed.monitored_barrier` refuses every backend that isn't named gloo."""
    torchs = dist.monitored_barrier

    @functools.wraps(torchs)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, kind):
            torchs(group, timeout, wait_all_ranks)
            return
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        chosen.monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def monitor(mailbox: Mailbox, seconds: float, wait_all_ranks: bool) -> None:
    """Rank 0's part."""
    if seconds <= 0 and mailbox.peers:
        raise TorchCollectiveTimeoutError(
            "Rank 0 timed out in monitoredBarrier after 0 ms; give it a timeout above zero",
            mailbox.peers,
        )
    arrivals = {peer: mailbox.receive(_token(), peer, _LABEL) for peer in mailbox.peers}
    end = now() + seconds
    failures: dict[int, BaseException | None] = {}
    for peer, arrival in arrivals.items():
        if not arrival.wait(end - now()) or arrival.error is not None:
            failures[peer] = arrival.error
            if not wait_all_ranks:
                break
    if failures:
        raise _failure(failures, seconds, wait_all_ranks)
    for release in [mailbox.send(_token(), peer, _LABEL) for peer in mailbox.peers]:
        release.result()


def report_to_rank_0(mailbox: Mailbox) -> None:
    """The other ranks' part. As in Gloo it has the group's timeout, since rank 0 may be late."""
    try:
        mailbox.send(_token(), 0, _LABEL).result()
        release = mailbox.receive(_token(), 0, _LABEL)
        release.start_deadline()
        release.result()
    except RuntimeError as error:
        error.args = (
            f"Rank {mailbox.rank} successfully reached monitoredBarrier, but received errors "
            f"while waiting for send/recv from rank 0: {error}",
        )
        raise


def _failure(
    failures: dict[int, BaseException | None], seconds: float, wait_all_ranks: bool
) -> Exception:
    ranks = f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, failures))}"
    message = f"[Rank 0]: {ranks} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
    for error in failures.values():
        if isinstance(error, TorchPeerLostError):
            return TorchPeerLostError(f"{message}: {error}", error.rank)
    cause = next(filter(None, failures.values()), "find what holds that up, or raise `timeout`")
    return TorchCollectiveTimeoutError(f"{message}; {cause}", failures)


def _token() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")
