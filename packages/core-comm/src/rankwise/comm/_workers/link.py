"""What a launcher gives the worker group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


@dataclass(frozen=True)
class Request:
    count: int
    resources: Mapping[str, float]
    strategy: str
    labels: Sequence[Mapping[str, str]] | None  # one selector for each worker

    def cluster_needs(self) -> list[str]:
        """What is asked for that local processes can't give."""
        needs = [
            f"the resource {name}" for name, n in self.resources.items() if n and name != "CPU"
        ]
        if "SPREAD" in self.strategy:
            needs.append(f"{self.strategy} placement")
        if self.labels and any(self.labels):
            needs.append("a label selector")
        return needs


class LinkBroken(Exception):
    """The worker is gone. The message says how, as in "was killed by SIGKILL"."""


class Launch(Protocol):
    def exchange(self, index: int, request: list[bytearray]) -> list[bytearray]:
        """Has a worker answer a request. Each worker is used by one thread."""

    def stop(self, busy: Sequence[int]) -> None:
        """Ends every worker, the `busy` ones without waiting, and so every exchange."""
