"""Sends the lines that a training function prints to the driver, which tags them by rank."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from rankwise.train._worker.protocol import Printed

_LONGEST_LINE = 65_536


class _Stream:
    """Replaces stdout or stderr. It stays between attempts, as logging's handlers refer to it."""

    def __init__(self, name: str, original: TextIO) -> None:
        self._name, self._original, self._pid = name, original, os.getpid()
        self._lock = threading.RLock()
        self._partial = ""
        self.post: Callable[[Printed], None] | None = None

    def write(self, text: str) -> int:
        post = self.post
        if post is None or os.getpid() != self._pid:  # a forked child must leave the channel alone
            return self._original.write(text)
        with self._lock:
            *lines, partial = (self._partial + text).split("\n")
            if len(partial) > _LONGEST_LINE:
                lines, partial = [*lines, _last_redraw(partial)], ""
            self._partial = partial
        for line in lines:
            post(Printed(_last_redraw(line), self._name))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def detach_from_driver(self) -> None:
        if self._partial:
            self.write("\n")
        self.post = None

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _last_redraw(line: str) -> str:
    """The last state of a line that a progress bar drew over and over."""
    return line.rstrip("\r").rpartition("\r")[2]


@contextlib.contextmanager
def forwarded(post: Callable[[Printed], None]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if not isinstance(stream, _Stream):
                setattr(sys, name, stream := _Stream(name, stream))
            stream.post = post
            undo.callback(stream.detach_from_driver)
        yield
