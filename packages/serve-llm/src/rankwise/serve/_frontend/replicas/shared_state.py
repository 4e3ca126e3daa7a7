"""What every replica must have been told: the adapters and the vocabulary."""

from collections import Counter
from collections.abc import Callable, Iterator

from rankwise.serve._engine.protocol import EngineCommand, LoadAdapter, UnloadAdapter, Vocabulary


class SharedState:
    """An adapter is unloaded only once no open choice has it, since that choice may yet move."""

    def __init__(self, broadcast: Callable[[EngineCommand], None]) -> None:
        self._broadcast = broadcast
        self._vocabulary: Vocabulary | None = None
        self._adapters: dict[int, LoadAdapter] = {}
        self._users: Counter[int] = Counter()
        self._unloaded: set[int] = set()

    def send(self, command: LoadAdapter | UnloadAdapter | Vocabulary) -> None:
        if isinstance(command, UnloadAdapter):
            self._unloaded.add(command.id)
            self._drop_if_unused(command.id)
            return
        if isinstance(command, Vocabulary):
            self._vocabulary = command
        else:
            self._adapters[command.id] = command
        self._broadcast(command)

    def for_new_engine(self) -> Iterator[EngineCommand]:
        if self._vocabulary is not None:
            yield self._vocabulary
        yield from self._adapters.values()

    def hold(self, adapter: int | None) -> None:
        if adapter is not None:
            self._users[adapter] += 1

    def release(self, adapter: int | None) -> None:
        if adapter is not None:
            self._users[adapter] -= 1
            self._drop_if_unused(adapter)

    def _drop_if_unused(self, adapter: int) -> None:
        if adapter in self._unloaded and not self._users[adapter]:
            self._unloaded.remove(adapter)
            del self._adapters[adapter], self._users[adapter]
            self._broadcast(UnloadAdapter(adapter))
