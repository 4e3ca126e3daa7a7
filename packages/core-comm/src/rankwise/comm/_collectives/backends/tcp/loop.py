"""A small event loop, for the thread that looks after a communicator's sockets.

Not asyncio: a forked child that collects its tasks would unregister the parent's sockets.
"""

import queue
import selectors
import socket
from collections.abc import Callable, Generator
from typing import Any

# A task yields the socket that it waits for, and EVENT_READ or EVENT_WRITE.
Task = Generator[tuple[socket.socket, int], None, None]


class SocketLoop:
    """Only `post` may be called from other threads."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[..., object], Any]] = queue.SimpleQueue()
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self.advance(self._clear_wake_ups())

    def post(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.put((function, args))
        try:
            self._waker.send(b"\0")
        except OSError as error:  # the loop is awake already, or closed
            if error.errno is None:  # raised by a signal handler, as a TimeoutError may be
                raise

    def _clear_wake_ups(self) -> Task:
        while True:
            yield self._woken, selectors.EVENT_READ
            self._woken.recv(4096)

    def advance(self, task: Task) -> None:
        """Runs the task until it waits."""
        if awaited := next(task, None):
            self._selector.register(*awaited, task)

    def run_once(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            self._selector.unregister(key.fileobj)
            self.advance(key.data)
        while not self._calls.empty():
            function, args = self._calls.get()
            function(*args)

    def close(self) -> None:
        """Closes the sockets that tasks wait for. It unregisters none, so a child may call it."""
        for key in list((self._selector.get_map() or {}).values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()
        self._waker.close()
