"""The worker's side of a call, under either launcher."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from rankwise.comm.devices._layout import WorkerMetadata
from rankwise.comm.runtime.channels import decode, encode, snapshot
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import Place, accelerator_ids
from rankwise.comm.runtime.version import check_version

_objects: dict[int, object] = {}
_name: str | None = None


def answer(request: list[bytearray], *leading: object) -> list[bytearray]:
    try:
        function, args, kwargs = decode(request)
        return snapshot(encode((function(*leading, *args, **kwargs), None)))
    except BaseException as error:
        return snapshot(encode((None, _failure_of(error))))


def _failure_of(error: BaseException) -> Failure:
    origin = _name or f"process {os.getpid()}"
    try:
        return Failure.of(error, origin)
    except KeyboardInterrupt:  # from a signal, or from the error's own methods
        return Failure.of(KeyboardInterrupt(f"while it reported {type(error).__name__}"), origin)


def outcome(reply: list[bytearray], origin: str) -> Any:
    """Decodes a reply in the driver. This never runs on the main thread, so it sees no Ctrl-C."""
    try:
        result, failure = decode(reply)
    except BaseException as error:
        # Wrapped in a Failure, so that a SystemExit from the value's own code can't end the driver.
        unreadable = Failure.of(error, "the driver").error()
        vars(unreadable)["__notes__"].append(f"The result from {origin} can't be unpickled here.")
        raise unreadable from None
    if failure is not None:
        raise failure.error()
    return result


def initialize(
    driver_host: str, driver_version: str | None, driver_path: list[str], interrupt_kills: bool
) -> tuple[WorkerMetadata, Place]:
    """A new worker's first call."""
    check_version("the driver", driver_host, driver_version)  # it may have been upgraded since
    if interrupt_kills:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A module's functions are pickled by name, so the worker must find the driver's modules.
    sys.path += [entry for entry in driver_path if entry not in sys.path]
    place = Place.here()
    metadata = WorkerMetadata(
        place.node_id, place.ip, socket.gethostname(), os.getpid(), accelerator_ids()
    )
    return metadata, place


def set_name(name: str) -> None:
    global _name
    _name = name


def create(key: int, cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    _objects[key] = cls(*args, **kwargs)


def apply(key: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(_objects[key], *args, **kwargs)


def forget_objects() -> None:
    _objects.clear()
