"""Futures whose callbacks may block, and may make collectives of their own.

torch runs a callback on the thread that completes the future or, if the future is already done, on
the thread that adds the callback. That differs from rank to rank, and so would the order of the
collectives. So each callback gets a ticket, and callbacks' collectives use a separate communicator,
in the order in which the program added the callbacks.
"""

# mypy: disable-error-code="override"

import contextvars
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from rankwise.comm._collectives.torch.dynamo import never_traced
from rankwise.comm._collectives.torch.outcome import Outcome
from rankwise.comm._errors import describe
from rankwise.comm.runtime.failures import PAUSE_SECONDS

_logger = logging.getLogger("rankwise")


class CallbackTicket:
    """A callback's position among those that one thread has added, including nested ones."""

    def __init__(self) -> None:
        if (parent := current_ticket()) is None:
            self.thread = threading.get_ident()
            self.order: tuple[int, ...] = (next(_added), 0)
        else:
            self.thread = parent.thread
            # After what the parent has done so far, and before the rest of it.
            self.order = (*parent.order, 0)
            parent.order = (*parent.order[:-1], parent.order[-1] + 1)
        self.ended = Outcome()

    def is_next(self, pause: float) -> bool:
        """Whether every earlier callback has returned. If not, waits up to `pause` for one."""
        earlier = [
            t for t in _open_tickets.copy() if t.thread == self.thread and t.order < self.order
        ]
        if earlier:
            earlier[0].ended.pause(pause)
        return not earlier

    def end(self) -> None:
        _open_tickets.discard(self)
        self.ended.finish()


_added = itertools.count()
_open_tickets: set[CallbackTicket] = set()
_ticket = contextvars.ContextVar[CallbackTicket | None]("ticket", default=None)
current_ticket = _ticket.get


@never_traced
class CallbackFuture(torch.futures.Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self._outcome = Outcome()

    def set_result(self, result: Any) -> None:
        try:
            super().set_result(result)
        finally:
            self._outcome.finish()

    def wait(self) -> Any:
        while not self.done():  # torch's own wait ignores Ctrl-C
            self._outcome.pause(PAUSE_SECONDS)
        return super().wait()

    def then(self, callback: Callable[["CallbackFuture"], object]) -> "CallbackFuture":
        following, ticket = CallbackFuture(), CallbackTicket()

        def call() -> object:
            _ticket.set(ticket)
            return callback(self)

        def run() -> None:
            try:
                value = contextvars.copy_context().run(call)
            except BaseException as error:
                ticket.end()
                following.set_exception(as_runtime_error(error))
                if not isinstance(error, Exception):
                    raise
            else:
                ticket.end()
                following.set_result(value)

        try:
            _open_tickets.add(ticket)
            if self.done() or not self._outcome.add_listener(lambda: start_thread(run)):
                run()
            return following
        except BaseException:
            ticket.end()
            raise

    def add_done_callback(self, callback: Callable[["CallbackFuture"], object]) -> None:
        def logged(future: CallbackFuture) -> None:
            try:
                callback(future)
            except Exception:
                _logger.exception("a future's callback failed")

        self.then(logged)


def start_thread(function: Callable[[], object]) -> None:
    """Not a daemon: a thread that is inside torch when Python exits aborts the process."""
    try:
        threading.Thread(target=function, name="rankwise-callback", daemon=False).start()
    except RuntimeError:  # no more threads can be started, or Python is exiting
        function()


def as_runtime_error(error: BaseException) -> RuntimeError:
    """Wraps the error in a RuntimeError, as torch's own futures do."""
    if isinstance(error, RuntimeError):
        return error
    wrapped = RuntimeError(f"{type(error).__name__}: {describe(error)}")
    wrapped.__cause__ = error
    return wrapped
