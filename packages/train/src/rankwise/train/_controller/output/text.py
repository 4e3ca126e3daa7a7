"""Turns a worker's bytes into whole lines, and finds a crash's stack in them."""

import re
from typing import NamedTuple

from rankwise.train._worker.output import END_MARK

_LONGEST_LINE = 2**20
_FATAL = b"Fatal Python error: "
_THREAD = re.compile(r"^(Current thread|Thread) 0x\w+.*\n((?:  .*\n)*)", re.MULTILINE)
# The frames below the training function are the same in every worker.
_OWN_FRAMES = re.compile(r'  File "[^\n]*/train/_worker/session\.py", line \d+ in _call\n.*', re.S)


class Lines(NamedTuple):
    logged: bytes
    shown: bytes


class LineSplitter:
    """Holds an unfinished line back, so that the lines of two streams don't mix."""

    def __init__(self) -> None:
        self.ends = 0  # how many functions' ends have been marked
        self._partial = b""
        self._redraw = b""  # a progress bar's last state, which the log has and the driver hasn't

    def add(self, data: bytes) -> Lines:
        *ended, rest = (self._partial + data).split(END_MARK)
        whole = b""
        for each in ended:
            whole += self._with_newline(each, bool(whole))
        self.ends += len(ended)
        cut = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        whole, self._partial = whole + rest[:cut], rest[cut:]
        if len(self._partial) > _LONGEST_LINE:
            whole, self._partial = whole + self._partial + b"\n", b""
        shown = self._redraw + whole
        cut = shown.rfind(b"\n") + 1
        self._redraw = shown[cut:] and _last_redraw(shown[cut:]) + b"\r"
        return Lines(whole, shown[:cut])

    def _with_newline(self, data: bytes, follows_newline: bool) -> bytes:
        is_open = not data.endswith(b"\n") if data else self._redraw and not follows_newline
        return data + b"\n" if is_open else data


def _last_redraw(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def tagged(rank: int, lines: bytes) -> str:
    """Whole lines as the driver shows them. A progress bar appears once, in its last state."""
    if b"\r" in lines:
        lines = b"\n".join(map(_last_redraw, lines.split(b"\n")))
    text, tag = lines.decode(errors="backslashreplace")[:-1], f"[rank {rank}] "
    return tag + text.replace("\n", f"\n{tag}") + "\n"


def crash_stack(stderr: bytes) -> str | None:
    """From `faulthandler`'s last report: the thread that crashed, and the main one."""
    _, fatal, rest = stderr.rpartition(_FATAL)
    if not fatal:
        return None
    report = (fatal + rest).decode(errors="backslashreplace")
    threads = _THREAD.findall(report)
    parts = [report.partition("\n")[0]]
    for index, (kind, frames) in enumerate(threads, 1):
        is_main = index == len(threads)  # the oldest thread comes last
        if is_main or kind == "Current thread":
            name = "The main thread" if is_main else "The thread that crashed"
            shown = _OWN_FRAMES.sub("", frames, 1) or frames
            parts.append(f"{name} (most recent call first):\n{shown.rstrip()}")
    return "\n".join(parts)
