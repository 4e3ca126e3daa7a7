"""What a launcher gives: slots for processes, and a link to the process in each."""

from typing import Protocol

# Added to a request's timeout, so that a wait which knows more about a freeze reports it first.
FROZEN_GRACE_SECONDS = 5.0


def frozen(timeout: float) -> str:
    return f"was frozen for over {timeout:g} s, as by SIGSTOP, and so was killed"


class WorkerGone(Exception):
    """The worker is gone. The message says how, as in "was killed by SIGKILL"."""


class WorkerConnection(Protocol):
    def exchange(self, request: list[bytearray]) -> list[bytearray]:
        """Has the worker answer, once it has started. For one thread."""

    def end(self, at_once: bool) -> None:
        """Ends the worker, and so the exchange. An idle one may be left to exit in good order."""


class Launcher(Protocol):
    def start(self, slot: int) -> WorkerConnection:
        """Doesn't wait. The slot's earlier process, if any, must have been ended."""

    def shortage(self) -> str | None:
        """What is asked for and what exists, unless all slots are known to have a place."""

    def close(self) -> None:
        """Frees what the launch made, after its links were ended."""
