"""The LoRA adapters that the engine holds, and which of them are in the workers' slots."""

from collections import OrderedDict
from collections.abc import Collection, Iterable

from rankwise.serve._adapter import AdapterWeights
from rankwise.serve._engine.scheduler import ScheduledBatch


class AdapterCache:
    """An adapter reaches its slot inside the first step that needs it. Steps run in order, so none
    that is under way can find its adapter replaced."""

    def __init__(self, slots: int) -> None:
        self._count = slots
        self.weights: dict[int, AdapterWeights] = {}
        self.unloaded: set[int] = set()  # but kept for the requests that still need them
        self._slots: OrderedDict[int, int] = OrderedDict()  # by adapter, least recently used first

    def check(self, adapters: Iterable[int | None]) -> None:
        if any(x is not None and not (self._count and x in self.weights) for x in adapters):
            raise LookupError("its LoRA adapter is not loaded")

    def assign(self, batch: ScheduledBatch, running: Collection[int]) -> dict[int, AdapterWeights]:
        """Gives each chunk its slot, and returns what to write to slots first.

        `running` are the adapters of the running sequences, and are no more than the slots.
        """
        written = {}
        for sequence, chunk in batch.items():
            if (adapter := sequence.request.adapter) is None:
                continue
            if adapter not in self._slots:
                self._slots[adapter] = slot = self._spare_slot(running)
                written[slot] = self.weights[adapter]
            self._slots.move_to_end(adapter)
            chunk.adapter = self._slots[adapter]
        return written

    def _spare_slot(self, running: Collection[int]) -> int:
        if empty := set(range(self._count)).difference(self._slots.values()):
            return min(empty)
        return self._slots.pop(next(each for each in self._slots if each not in running))

    def drop_unloaded(self, needed: Collection[int | None]) -> None:
        for adapter in self.unloaded.difference(needed):
            self.unloaded.remove(adapter)
            self.weights.pop(adapter, None)
            self._slots.pop(adapter, None)

    def forget_slots(self) -> None:
        """After a failed step, or for new workers."""
        self._slots.clear()
