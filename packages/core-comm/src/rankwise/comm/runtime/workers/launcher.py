"""The interface of the `mp` and `ray` launchers: start a process in a slot, and connect to it."""

from typing import Protocol

from rankwise.comm.runtime.platform import Place

# Added to the freeze timeout, so that a collective's more precise timeout error comes first.
FROZEN_GRACE_SECONDS = 5.0


def frozen(timeout: float) -> str:
    return f"was frozen for over {timeout:g} s, as by SIGSTOP, and so was killed"


class WorkerGone(Exception):
    """The worker is gone. The message says how, as in "was killed by SIGKILL"."""


class WorkerConnection(Protocol):
    def exchange(self, request: list[bytearray]) -> list[bytearray]:
        """Sends a request, once the worker has started, and returns its reply. Not thread-safe."""

    def bypass_ray(self, place: Place) -> None:
        """Has later exchanges go straight to the worker, which runs at `place`."""

    def end(self, at_once: bool) -> None:
        """Ends the worker and any exchange. Unless `at_once`, an idle worker may exit cleanly."""


class Launcher(Protocol):
    def start(self, slot: int) -> WorkerConnection:
        """Starts a worker without waiting. The slot's previous worker must have been ended."""

    def shortage(self) -> str | None:
        """Compares the resources asked for with those available. None if every slot is placed."""

    def close(self) -> None:
        """Frees the launcher's resources. End its workers first."""
