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

# What is released when an owner is collected, by the id of a weak reference to that owner.
_held: dict[int, tuple[object, ...]] = {}


class _Proxy:
    pass


def finalize(
    owner: object, function: Callable[..., object], *args: Any, at_exit: bool = True
) -> Callable[[], object]:
    """Like `weakref.finalize`: runs once, on a call, when `owner` is collected, or at exit."""
    proxy = _Proxy()
    finalizer = weakref.finalize(proxy, function, *args)
    finalizer.atexit = at_exit
    dropped = weakref.ref(owner, _inbox(os.getpid()).put)
    # The arguments too, since they may have finalisers of their own.
    _held[id(dropped)] = (dropped, proxy, args)
    return finalizer


@functools.cache
def _inbox(pid: int) -> queue.SimpleQueue[object]:
    """The finaliser thread's queue. Each process has its own: a thread doesn't survive a fork."""
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    start_call("rankwise-finalizers", _release_collected, inbox)
    atexit.register(_flush, inbox, pid)
    return inbox


def _release_collected(inbox: queue.SimpleQueue[object]) -> None:
    while True:
        if isinstance(item := inbox.get(), SafeFuture):
            item.set_result(None)
        else:
            _held.pop(id(item), None)


def _flush(inbox: queue.SimpleQueue[object], pid: int) -> None:
    if os.getpid() == pid:
        inbox.put(done := SafeFuture[None]())
        done.result()
