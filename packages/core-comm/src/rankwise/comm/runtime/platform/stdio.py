"""The C library's own buffer for standard output, which Python's streams bypass."""

import ctypes

_LINE_BUFFERED = 1
_libc = ctypes.CDLL(None)


def flush_c_stdout() -> None:
    _libc.fflush(ctypes.c_void_p.in_dll(_libc, "stdout"))


def line_buffer_c_stdout() -> None:
    """As on a terminal. Otherwise a crash would lose the last few kilobytes of `printf`."""
    _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
