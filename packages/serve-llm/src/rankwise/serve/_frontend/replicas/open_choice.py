"""What the frontend keeps of a choice, so that any replica can go on with it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rankwise.serve._engine.protocol import AddRequests, EngineRequest
from rankwise.serve._frontend.engine_client import Listener

# A replica may be killed from outside at any moment, so one failure proves little.
_SUSPICIOUS_FAILURES = 2


@dataclass(eq=False)
class OpenChoice:
    request: EngineRequest
    group: AddRequests  # the client's request
    listener: Listener
    output: list[int] = field(default_factory=list)
    replica: int | None = None  # None while it waits for one
    # New at each move, so that a late token from an earlier replica is not taken for the next.
    engine_id: int = -1
    pending_tokens: int = 0  # what its replica must compute before the next token
    # Since its last token: the replicas whose failure it may have caused, and who awaits a verdict.
    failed_on: list[int] = field(default_factory=list)
    on_innocent: list[Callable[[], None]] = field(default_factory=list)
    on_guilty: list[Callable[[], None]] = field(default_factory=list)

    @property
    def is_suspicious(self) -> bool:
        return len(self.failed_on) >= _SUSPICIOUS_FAILURES

    def stays(self, is_crash: bool) -> bool:
        """After a step with it has failed. The likeliest cause of a crash is a newcomer."""
        return self.is_suspicious or (is_crash and not self.output)

    def clear_of_suspicion(self) -> None:
        for tell in self.on_innocent:
            tell()
        self.failed_on, self.on_innocent, self.on_guilty = [], [], []

    def engine_request(self) -> EngineRequest:
        return replace(self.request, id=self.engine_id, output=list(self.output))
