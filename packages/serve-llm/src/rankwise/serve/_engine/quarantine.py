"""Finding the request that makes steps fail, so that it alone fails.

The sequences of a failed step are suspects. Each in turn runs alone, until it gets its next token
or fails again. The engine first makes sure that the workers can compute a step at all.
"""

import hashlib
import re

import msgspec
from msgspec.structs import replace

from rankwise.comm import WorkerDiedError
from rankwise.serve._engine.protocol import AddRequests, EngineRequest
from rankwise.serve._engine.restarts import WINDOW_SECONDS
from rankwise.serve._engine.sequence import Sequence

# A worker may be killed from outside at any moment, so one death proves little.
_LOSSES_ALONE = 2
_MOST_REMEMBERED = 1024
# As the local launcher words it: an exit, or SIGILL, SIGABRT, SIGBUS, SIGFPE or SIGSEGV.
_OWN_END = re.compile(r"exited with status|killed by signal (4|6|7|8|11) ")


def is_crash(cause: Exception) -> bool:
    """Whether a worker is known to have ended by itself, and not from outside."""
    return isinstance(cause, WorkerDiedError) and _OWN_END.search(str(cause)) is not None


class Quarantine:
    def __init__(self) -> None:
        self.suspects: dict[Sequence, int] = {}  # in running order, each with its failures alone

    def first(self) -> Sequence:
        return next(iter(self.suspects))

    def record_failure(self, computed: list[Sequence], is_loss: bool) -> Sequence | None:
        """Returns the culprit, once known. `is_loss` means that a worker died or froze."""
        if not self.suspects:
            self.suspects = dict.fromkeys(computed, 0)
        elif (suspect := self.first()) in computed:
            self.suspects[suspect] += 1
            if not is_loss or self.suspects[suspect] >= _LOSSES_ALONE:
                return suspect
        return None

    def release(self, sequence: Sequence) -> None:
        self.suspects.pop(sequence, None)


class FailedRequests:
    """Requests that made steps fail. If sent again soon, they fail at once and delay nobody."""

    def __init__(self) -> None:
        self._found: dict[bytes, tuple[float, str]] = {}  # when, and the error; oldest first

    def add(self, request: EngineRequest, grammars: list[str], error: str, now: float) -> None:
        self._found[_digest(request, grammars)] = (now, error)
        if len(self._found) > _MOST_REMEMBERED:
            del self._found[next(iter(self._found))]

    def error_of(self, group: AddRequests, now: float) -> str | None:
        self._found = {key: x for key, x in self._found.items() if now - x[0] < WINDOW_SECONDS}
        firsts = (each for each in group.requests if self._found and not each.sampling.choice)
        digests = (_digest(request, group.grammars) for request in firsts)
        return next((self._found[each][1] for each in digests if each in self._found), None)


def _digest(request: EngineRequest, grammars: list[str]) -> bytes:
    seed = request.sampling.seed if request.has_own_seed else 0
    sampling = replace(request.sampling, choice=0, seed=seed)
    grammar = None if request.grammar is None else grammars[request.grammar]
    asked = (replace(request, id=0, sampling=sampling, grammar=None, output=[]), grammar)
    return hashlib.sha256(msgspec.msgpack.encode(asked)).digest()
