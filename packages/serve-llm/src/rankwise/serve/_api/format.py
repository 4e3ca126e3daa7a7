"""What the kinds of answer have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from rankwise.serve._api.schema import Json
from rankwise.serve._frontend.generation import Delta
from rankwise.serve._frontend.jobs import TokenizedRequest

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Format(ABC):
    """One kind of answer. A whole answer is its stream's pieces joined, so the two agree."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    requests: list[TokenizedRequest]

    @abstractmethod
    def pieces(self, delta: Delta) -> Iterator[Json]:
        """Each is one choice of a streamed chunk."""

    @abstractmethod
    def join(self, pieces: list[Json]) -> Json:
        """The whole choice."""


def join_logprobs(pieces: list[Json]) -> Json | None:
    parts = [piece["logprobs"] for piece in pieces if piece["logprobs"]]
    return {name: [x for part in parts for x in part[name]] for name in parts[0]} if parts else None
