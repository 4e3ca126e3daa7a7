"""What a route gives to `GenerationResponse`: the requests to run, and how to write the answer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwise.serve._api.errors import ApiError
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta


@dataclass
class ResponseFacts:
    """What every format reports beside the text. The counts are those so far."""

    model: str
    id: str = ""
    created: int = field(default_factory=lambda: int(time.time()))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    fingerprint: str | None = None  # the weights' version, on a server that takes pushes


class ResponseFormatter(ABC):
    """A whole response is built from the same pieces as a stream, so the two agree."""

    id_prefix: str
    requests: list[TokenizedRequest]
    repeats_prompt = False  # if so, a choice's first delta may take long to format
    scoring_field = "prompt_logprobs"  # the one that asks for the prompt's logprobs

    def __init__(self, model: str) -> None:
        self.facts = ResponseFacts(model)

    def opening(self) -> bytes:
        """The events before the first token."""
        return b""

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self, error: ApiError | None) -> bytes:
        """The events that end a stream."""

    @abstractmethod
    def keep(self, delta: Delta) -> None:
        """In place of the three above, for a response that is not streamed."""

    @abstractmethod
    def body(self) -> Iterator[bytes]:
        """The JSON of all that was kept, in parts, between which other requests may run."""
