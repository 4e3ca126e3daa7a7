"""The native loops of a compiled graph. They are here so that dag installs without a compiler."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NewType, NoReturn, Protocol

from rankwise.comm import _native
from rankwise.comm._native import DriverEnds, Execution, InputSender, OutputReceiver
from rankwise.comm.runtime.channels import Reader, Writer
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure

Slots = list[Any]
NativeStep = NewType("NativeStep", tuple[Any, ...])

NUMBER_BYTES = 8  # each message on an edge ends with its execution's number
_READ, _WRITE, _COMPUTE, _CALL = range(4)  # as in `native/steps.c`


class LoopHooks(Protocol):
    def check_stopped(self) -> None:
        """Runs at each pause in a wait, and raises to end the loop."""

    def failure(self, error: BaseException, origin: str | None) -> Failure:
        """The value that takes the place of one that could not be computed, encoded or decoded."""

    def failure_if_no_room(self, error: BaseException, origin: None) -> Failure:
        """Likewise for a value that could not be written. Raises if the channel is at fault."""

    def out_of_step(self, reader: Reader) -> Exception:
        """The error for a message of another execution."""


def read_step(reader: Reader, slot: int) -> NativeStep:
    return NativeStep((_READ, reader, slot))


def write_step(writers: Sequence[Writer], slot: int, carries_value: bool) -> NativeStep:
    """Without `carries_value`, it writes None in place of any value but a failure."""
    return NativeStep((_WRITE, tuple(writers), slot, carries_value))


def compute_step(
    function: Callable[..., Any],
    args: tuple[int, ...] | None,
    inputs: tuple[int, ...],
    slot: int,
    origin: str,
    then: Callable[[Slots], None] | None,
) -> NativeStep:
    """Calls `function` under the lock, with the slots `args` or else with the list of all slots.

    A failure in one of `inputs` is stored in place of the result. `then` runs either way.
    """
    return NativeStep((_COMPUTE, function, args, inputs, slot, origin, then))


def call_step(function: Callable[[Slots], None]) -> NativeStep:
    return NativeStep((_CALL, function))


def run_steps(
    steps: Sequence[NativeStep],
    slots: Slots,
    hooks: LoopHooks,
    lock: threading.Lock,
    record: Callable[[int, int, int, int], None] | None,
) -> NoReturn:
    """Runs the steps on a new copy of `slots` for each execution, until something raises.

    `record` gets each step's index, its start and duration in nanoseconds, and its execution.
    """
    _native.run_steps(
        tuple(steps), slots, hooks, Failure, lock.acquire, lock.release, record, PAUSE_SECONDS
    )
