"""A worker's loop over the driver's calls, which can give the main thread to a long function.

Calls run on the main thread. While a function has that, a second thread answers them instead.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from rankwise.comm.runtime.threads import SafeFuture, settle
from rankwise.comm.runtime.workers import rpc

T = TypeVar("T")

# For the main thread: a function to run, the next request, or None once the driver has gone.
_Work = tuple[Future[Any], Callable[[], Any]] | list[bytearray] | None

_for_main: queue.SimpleQueue[_Work] = queue.SimpleQueue()
_latest_run: Future[Any] | None = None


class DriverLink(NamedTuple):
    receive: Callable[[], list[bytearray]]  # both raise ConnectionError once the driver has gone
    send: Callable[[list[bytearray]], None]
    on_close_while_busy: Callable[[], object]  # since `serve` can't return while a function runs


def run_on_main_thread(function: Callable[[], T]) -> Future[T]:
    """Starts the function once the present call has returned. Later calls don't wait for it.

    The driver must have called the worker's `bypass_ray` first.
    """
    global _latest_run
    future: Future[T] = SafeFuture()
    _latest_run = future
    _for_main.put((future, function))
    return future


def serve(driver: DriverLink) -> None:
    """Answers calls until the driver has gone."""
    with contextlib.suppress(ConnectionError):
        request: list[bytearray] | None = driver.receive()
        while request is not None:
            driver.send(rpc.answer(request))
            del request  # it may be large
            request = driver.receive() if _main_is_free() else _run_functions(driver)


def _main_is_free() -> bool:
    return _latest_run is None or _latest_run.done()


def _run_functions(driver: DriverLink) -> list[bytearray] | None:
    """Returns the first request that comes after they have ended."""
    threading.Thread(
        target=_serve_meanwhile, args=(driver,), name="rankwise-calls", daemon=True
    ).start()
    while isinstance(work := _for_main.get(), tuple):
        settle(*work)
    return work


def _serve_meanwhile(driver: DriverLink) -> None:
    request = None
    try:
        while (request := driver.receive()) and not _main_is_free():
            driver.send(rpc.answer(request))
            request = None
    except ConnectionError:
        request = None
        if not _main_is_free():
            driver.on_close_while_busy()
    finally:
        _for_main.put(request)
