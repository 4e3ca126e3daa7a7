"""Futures whose callbacks may block, and may make collectives of their own.

torch runs a callback on the thread that completes the future or, if that is past, on the one that
adds the callback. Which it is, and so where its collectives fall among the program's, differs from
rank to rank. So we mark callbacks on either thread. Their collectives go over a communicator of
their own, in the order in which the program added the callbacks.
"""

# mypy: disable-error-code="override"

import contextvars
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from rankwise.comm._collectives.torch.compiler import never_traced
from rankwise.comm._collectives.torch.outcome import Outcome
from rankwise.comm._errors import describe
from rankwise.comm.runtime.failures import PAUSE_SECONDS

_logger = logging.getLogger("rankwise")


class Turn:
    """A callback's place among those that one thread has added, and those that they add."""

    def __init__(self) -> None:
        if (parent := current_turn()) is None:
            self.thread = threading.get_ident()
            self.place: tuple[int, ...] = (next(_added), 0)
        else:
            self.thread = parent.thread
            # After what the parent has done so far, and before the rest of it.
            self.place = (*parent.place, 0)
            parent.place = (*parent.place[:-1], parent.place[-1] + 1)
        self.ended = Outcome()

    def has_come(self, pause: float) -> bool:
        """Whether every earlier callback has returned. If not, waits a while for one."""
        earlier = [
            t for t in _open_turns.copy() if t.thread == self.thread and t.place < self.place
        ]
        if earlier:
            earlier[0].ended.pause(pause)
        return not earlier

    def end(self) -> None:
        _open_turns.discard(self)
        self.ended.finish()


_added = itertools.count()
_open_turns: set[Turn] = set()
_turn: contextvars.ContextVar[Turn | None] = contextvars.ContextVar("turn", default=None)
current_turn = _turn.get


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
        following, turn = CallbackFuture(), Turn()

        def call() -> object:
            _turn.set(turn)
            return callback(self)

        def run() -> None:
            try:
                value = contextvars.copy_context().run(call)
            except BaseException as error:
                turn.end()
                following.set_exception(as_runtime_error(error))
                if not isinstance(error, Exception):
                    raise
            else:
                turn.end()
                following.set_result(value)

        try:
            _open_turns.add(turn)
            if self.done() or not self._outcome.add_listener(lambda: start_thread(run)):
                run()
            return following
        except BaseException:
            turn.end()
            raise

    def add_done_callback(self, callback: Callable[["CallbackFuture"], object]) -> None:
        def logged(future: CallbackFuture) -> None:
            try:
                callback(future)
            except Exception:
                _logger.exception("a future's callback failed")

        self.then(logged)


def start_thread(function: Callable[[], object]) -> None:
    """No daemon: a thread that is inside torch when the interpreter ends aborts the process."""
    try:
        threading.Thread(target=function, name="rankwise-callback", daemon=False).start()
    except RuntimeError:  # there is no room for another thread, or Python is exiting
        function()


def as_runtime_error(error: BaseException) -> RuntimeError:
    """What torch's own futures raise."""
    if isinstance(error, RuntimeError):
        return error
    wrapped = RuntimeError(f"{type(error).__name__}: {describe(error)}")
    wrapped.__cause__ = error
    return wrapped
