"""Moves communication to the background wherever independent compute follows it.

Background steps run in order on one thread, so each still starts at its place in the global order.
Only the writes of their results are put off. Those are made before the actor next waits for
another, which might need them first.
"""

import dataclasses

from rankwise.dag._planning.steps import (
    Communication,
    Compute,
    Join,
    Read,
    Step,
    Write,
    slots_read,
    slots_written,
)


def overlap(steps: list[Step]) -> list[Step]:
    result: list[Step] = []
    window = _Window()
    for step in steps:
        if not window.admits(step):
            result += window.close()
            window = _Window()
        if window.steps or isinstance(step, Communication):
            window.add(step)
        else:
            result.append(step)
    return result + window.close()


class _Window:
    """A communication step, and the steps after it that need none of the results under way."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._meanwhile: list[Step] = []
        self._endings: list[list[Step]] = []  # each background step's join, then its writes
        self._ending_of_slot: dict[int, list[Step]] = {}
        self._owes_writes = False

    def admits(self, step: Step) -> bool:
        if isinstance(step, Read):
            return step.from_driver or not self._owes_writes
        return isinstance(step, Write) or self._ending_of_slot.keys().isdisjoint(slots_read(step))

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if isinstance(step, Communication):
            self._meanwhile.append(dataclasses.replace(step, in_background=True))
            self._endings.append([Join()])
            self._ending_of_slot.update(dict.fromkeys(slots_written(step), self._endings[-1]))
        elif isinstance(step, Write) and step.slot in self._ending_of_slot:
            self._ending_of_slot[step.slot].append(step)
            self._owes_writes = True
        else:
            self._meanwhile.append(step)

    def close(self) -> list[Step]:
        if not any(isinstance(step, Compute) for step in self.steps):
            return self.steps
        return self._meanwhile + [step for ending in self._endings for step in ending]
