"""Moves communication to the background wherever independent compute follows it.

Background steps run in order on one thread, so each still starts at its place in the global order.
Only the writes of their results are delayed. The actor makes those writes before it next waits for
another actor, since that actor may be waiting for them.
"""

import dataclasses

from rankwise.dag._planning import steps
from rankwise.dag._planning.steps import ActorStep


def overlap(schedule: list[ActorStep]) -> list[ActorStep]:
    result: list[ActorStep] = []
    window = _Window()
    for step in schedule:
        if not window.admits(step):
            result += window.close()
            window = _Window()
        if window.steps or isinstance(step, steps.Communication):
            window.add(step)
        else:
            result.append(step)
    return result + window.close()


class _Window:
    """A communication step, and the steps after it that need no background result."""

    def __init__(self) -> None:
        self.steps: list[ActorStep] = []
        self._overlapped: list[ActorStep] = []
        self._deferred: list[list[ActorStep]] = []  # each background step's join, then its writes
        self._deferred_by_slot: dict[int, list[ActorStep]] = {}
        self._has_deferred_writes = False

    def admits(self, step: ActorStep) -> bool:
        if isinstance(step, steps.Read):
            return step.from_driver or not self._has_deferred_writes
        needs_result = not self._deferred_by_slot.keys().isdisjoint(steps.slots_read(step))
        return isinstance(step, steps.Write) or not needs_result

    def add(self, step: ActorStep) -> None:
        self.steps.append(step)
        if isinstance(step, steps.Communication):
            self._overlapped.append(dataclasses.replace(step, in_background=True))
            self._deferred.append([steps.Join()])
            self._deferred_by_slot |= dict.fromkeys(steps.slots_written(step), self._deferred[-1])
        elif isinstance(step, steps.Write) and step.slot in self._deferred_by_slot:
            self._deferred_by_slot[step.slot].append(step)
            self._has_deferred_writes = True
        else:
            self._overlapped.append(step)

    def close(self) -> list[ActorStep]:
        if not any(isinstance(step, steps.Compute) for step in self.steps):
            return self.steps
        return self._overlapped + [step for each in self._deferred for step in each]
