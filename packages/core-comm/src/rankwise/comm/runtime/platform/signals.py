"""Signals as the kernel sees them. Python's `signal` works only on the main thread."""

import ctypes
import os
import signal
import socket
import struct
from collections.abc import Iterator

_CREDENTIALS = struct.Struct("iII")
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def has_default_action(number: int) -> bool:
    """Unlike `signal.getsignal`, this knows of the handlers that native code has set."""
    return not _get_handler(number)


def die_by_signal(number: int) -> None:
    _set_handler(number, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


class SignalSocket:
    """Tells any thread of the signals that have a Python handler, before that handler runs."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair(type=socket.SOCK_DGRAM)
        # A forked child writes its signals here too. The sender's pid tells them apart.
        self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def attach(self) -> None:
        """Call it on the main thread. It lasts until other code sets the wakeup descriptor."""
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def take(self) -> Iterator[int]:
        """The signals that this process got since the last call."""
        while True:
            try:
                number, sender, _, _ = self._reader.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return
            if _CREDENTIALS.unpack(sender[0][2])[0] == os.getpid():
                yield number[0]
