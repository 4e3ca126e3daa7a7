"""Runs a process group's collectives in order, on the caller's thread or in the background."""

import threading
from collections.abc import Callable
from typing import cast

import torch.distributed as dist

from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._collectives.connect import init
from rankwise.comm._collectives.managed import ManagedCommunicator
from rankwise.comm._collectives.torch.callbacks import CallbackTicket, current_ticket
from rankwise.comm._collectives.torch.errors import for_torch
from rankwise.comm._collectives.torch.outcome import SUCCESS, Outcome
from rankwise.comm._errors import CollectiveTimeoutError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, wait_until
from rankwise.comm.runtime.threads import SerialExecutors, start_call, wait_for_futures

CollectiveFn = Callable[[Communicator], object]


class _Queue:
    """One communicator, which runs one collective at a time."""

    def __init__(self, name: str, comm: Communicator) -> None:
        self.name, self.comm = name, cast(ManagedCommunicator, comm)
        self.watch = self.comm.watch
        self.executors = SerialExecutors()
        self.in_use = threading.Lock()  # an interrupt that leaves it held also breaks the group
        self.thread: int | None = None


class CollectiveExecutor:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        comm = init("host", rank=rank, world_size=size, store=store, timeout=timeout)
        self._main, self.timeout = _Queue("torch", comm), timeout
        self._queues = [self._main]  # the callbacks' queue is added on first use
        self.comm, self.watch = self._main.comm, self._main.watch

    def run(self, operation: CollectiveFn, is_async: bool, timeout: float | None) -> Outcome:
        """Unless `is_async`, waits for the operation and raises its error."""
        try:
            queue = self._main if (ticket := current_ticket()) is None else self._await_turn(ticket)
            if not (is_async or queue.executors.busy) or queue.thread == threading.get_ident():
                self._run_now(queue, operation, timeout)
                return SUCCESS
            queue.watch.check_open()
            outcome = Outcome()
            job = queue.comm.for_background(lambda: self._run_now(queue, operation, timeout))
            queue.executors.submit(queue.name, self._run_in_background, queue, job, outcome)
            if not is_async:
                outcome.result()
            return outcome
        except BaseException as error:
            raise self.fail(error) from error.__cause__

    def _run_now(self, queue: _Queue, operation: CollectiveFn, timeout: float | None) -> None:
        while not queue.in_use.acquire(True, PAUSE_SECONDS):
            queue.watch.check_open()
        try:
            if timeout is not None:
                queue.watch.timeout = timeout
            operation(queue.comm)
        finally:
            queue.watch.timeout = self.timeout
            queue.in_use.release()

    def _run_in_background(self, queue: _Queue, job: Callable[[], None], outcome: Outcome) -> None:
        queue.thread = threading.get_ident()
        try:
            self.settle(outcome, job)
        finally:
            queue.thread = None

    def settle(self, outcome: Outcome, job: Callable[[], object]) -> None:
        try:
            job()
        except BaseException as error:
            outcome.finish(self.fail(error))
        else:
            outcome.finish()

    def fail(self, error: BaseException) -> BaseException:
        """Breaks the group, which may be in the middle of a call. Returns the error to raise."""
        # These come from checks on arguments, before anything is sent.
        if not isinstance(error, TypeError | ValueError):
            for queue in self._queues:
                queue.watch.break_with(error)
        return for_torch(error)

    def _await_turn(self, ticket: CallbackTicket) -> _Queue:
        def is_next(pause: float) -> bool:
            self.watch.check_open()
            return ticket.is_next(pause)

        if not wait_until(is_next, self.timeout):
            raise CollectiveTimeoutError(
                f"a future's callback on rank {self.comm.rank} waited {self.timeout:g} s to make "
                "a collective, for a callback that was added before it; add the callbacks that "
                "make collectives first",
                [self.comm.rank],
            )
        if len(self._queues) == 1:
            # On a thread that Ctrl-C can't reach, or peers could wait on a half-made communicator.
            made = start_call("rankwise-connect", self._connect_callbacks)
            while not wait_for_futures([made], PAUSE_SECONDS):
                self.watch.check_open()
            made.result()
        return self._queues[1]

    def _connect_callbacks(self) -> None:
        main, watch = self.comm, self.watch
        comm = main._subgroup("callbacks", main.rank, main.world_size, watch.gone)
        self._queues.append(queue := _Queue("torch-callbacks", comm))
        queue.watch.timeout = self.timeout
        if watch.closed_reason is not None:
            comm.abort()

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        for queue in self._queues:
            queue.watch.timeout = timeout

    def abort(self) -> None:
        for queue in self._queues:
            queue.comm.abort()

    def drain(self) -> None:
        for queue in self._queues:
            queue.executors.drain()

    def stop(self, wait_seconds: float) -> None:
        for queue in self._queues:
            queue.executors.stop(wait_seconds)

    def destroy(self) -> None:
        for queue in self._queues:
            queue.comm.destroy()
