"""Cleaning up after a dropped object, on a thread of its own.

Python ignores what a finaliser raises, so one that ran on the main thread would swallow Ctrl-C.
"""

import atexit
import functools
import os
import queue
import weakref
from collections.abc import Callable
from typing import Any

from rankwise.comm.runtime.threads.futures import SafeFuture
from rankwise.comm.runtime.threads.serial import start_call

# By the id of a weak reference to each owner: all that is to be let go when the owner is.
_held: dict[int, tuple[object, ...]] = {}


class _StandIn:
    pass


def finalize(
    owner: object, function: Callable[..., object], *args: Any, at_exit: bool = True
) -> Callable[[], object]:
    """As `weakref.finalize`: runs once, when it is called, `owner` is dropped, or Python exits."""
    stand_in = _StandIn()
    finalizer = weakref.finalize(stand_in, function, *args)
    finalizer.atexit = at_exit
    dropped = weakref.ref(owner, _inbox(os.getpid()).put)
    # The arguments too, since they may have finalisers of their own.
    _held[id(dropped)] = (dropped, stand_in, args)
    return finalizer


@functools.cache
def _inbox(pid: int) -> queue.SimpleQueue[object]:
    """One for each process: a thread doesn't survive a fork."""
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    start_call("rankwise-finalizers", _let_go, inbox)
    atexit.register(_flush, inbox, pid)
    return inbox


def _let_go(inbox: queue.SimpleQueue[object]) -> None:
    while True:
        if isinstance(item := inbox.get(), SafeFuture):
            item.set_result(None)
        else:
            _held.pop(id(item), None)


def _flush(inbox: queue.SimpleQueue[object], pid: int) -> None:
    if os.getpid() == pid:
        inbox.put(done := SafeFuture[None]())
        done.result()
