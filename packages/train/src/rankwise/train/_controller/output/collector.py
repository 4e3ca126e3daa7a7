"""Reads the output of a group's workers on one thread, from their first attempt to their end."""

import contextlib
import functools
import os
import queue
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from rankwise.comm.runtime.failures import Deadline, wait_until
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.threads import Notifier, start_call, wait_for_futures
from rankwise.comm.runtime.workers import ElasticWorkerGroup, WorkerHandle
from rankwise.train._controller.output import files, links, text
from rankwise.train._controller.output.spool import Spool
from rankwise.train._controller.progress import write_text
from rankwise.train._errors import logger
from rankwise.train._storage.location import Location
from rankwise.train._worker.output import END_MARK, STREAMS

_READ_BYTES = 64 * 1024
_TAIL_BYTES = 256 * 1024  # room for the stacks of many threads
_FLUSH_SECONDS = 5.0
_ARRIVAL_SECONDS = 1.0
_LAST_WRITE_SECONDS = 30.0


class WorkerOutput:
    def __init__(self, rank: int, is_piped: bool) -> None:
        self.rank, self.is_piped = rank, is_piped
        self.connected: Future[None] | None = None
        self.on_exit: Callable[[], object] = int
        self.lines = {name: text.LineSplitter() for name in STREAMS}
        self.open_streams = set(STREAMS)
        self.functions = 0  # how many the worker was given
        self.tail = bytearray()  # of stderr


class OutputCollector:
    """Other threads only queue commands for the reading thread, so Ctrl-C can't cut one short."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._workers: weakref.WeakKeyDictionary[WorkerHandle, WorkerOutput]
        self._workers = weakref.WeakKeyDictionary()
        self._sources: dict[int, tuple[WorkerOutput, str]] = {}  # by descriptor
        self._logs: dict[int, files.RankLog] = {}
        self._screen, self._storage = Spool("rankwise-print"), Spool("rankwise-logs")
        self._dropping: set[tuple[Spool, int]] = set()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._changed, self._rounds, self._is_closed = Notifier(), 0, False
        self._wakeup = os.eventfd(0)
        weakref.finalize(self, os.close, self._wakeup).atexit = False
        self._reading = start_call("rankwise-output", self._read_until_closed)

    def begin(self, worker: WorkerHandle, on_exit: Callable[[], object]) -> Future[None]:
        """Call it before each attempt. `on_exit` may tell of a local worker's death, at once."""
        if (source := self._workers.get(worker)) is None:
            source = WorkerOutput(worker.rank, Place.here().shares_memory_with(worker.place))
            self._workers[worker] = source
        source.on_exit = on_exit
        moment = time.strftime("%Y-%m-%d %H:%M:%S %z")
        header = f"[rankwise] {moment}: an attempt begins on {worker.name}\n".encode()
        self._command(self._begin, source, worker.rank, header)
        if source.connected is None:
            connect = links.connect_pipes if source.is_piped else links.connect_sockets
            source.connected = connect(worker, functools.partial(self._command, self._add, source))
        return source.connected

    def expect_end_mark(self, worker: WorkerHandle) -> None:
        self._workers[worker].functions += 1

    def await_shown(self, workers: Iterable[WorkerHandle]) -> None:
        """Waits for all that these workers' functions printed. They must have ended."""
        sources = [self._workers[worker] for worker in workers]
        self._await(
            lambda: all(
                each.lines[name].ends >= each.functions or name not in each.open_streams
                for each in sources
                for name in STREAMS
            )
        )
        self._catch_up()
        self._screen.flush()

    def crash_report(self, worker: WorkerHandle) -> str | None:
        """The Python stack of a worker that has died, if it crashed."""
        if (source := self._workers.get(worker)) is None:
            return None
        self._await_last_words([source])
        stack = text.crash_stack(bytes(source.tail))
        return stack and f"{stack}\nAll of its output is in {self._run / files.FOLDER}."

    def close(self) -> None:
        """Call it once the workers have ended."""
        self._await_last_words([source for source, _ in self._sources.copy().values()])
        self._command(setattr, self, "_is_closed", True)
        wait_for_futures([self._reading], _LAST_WRITE_SECONDS)
        if not self._storage.flush(_LAST_WRITE_SECONDS):
            logger.warning("%s does not answer; its logs are incomplete", self._run / files.FOLDER)
        self._screen.flush()
        self._storage.stop()
        self._screen.stop()

    def _await_last_words(self, sources: list[WorkerOutput]) -> None:
        """A pipe holds them already, and a child that lives on may keep it open."""
        self._await(lambda: not any(each.open_streams for each in sources if not each.is_piped))
        if any(each.open_streams for each in sources):
            self._catch_up()

    def _catch_up(self) -> None:
        """Waits for one whole round of reading, which empties each pipe."""
        rounds: list[int] = []
        self._command(lambda: rounds.append(self._rounds))
        self._await(lambda: rounds and self._rounds > rounds[0])

    def _await(self, is_ready: Callable[[], object]) -> None:
        def attempt(pause: float) -> object:
            self._changed.wait(pause, is_ready)
            return is_ready()

        wait_until(attempt, _ARRIVAL_SECONDS)

    def _command(self, function: Callable[..., object], *args: object) -> None:
        self._commands.put(functools.partial(function, *args))
        os.eventfd_write(self._wakeup, 1)

    # The rest runs on the reading thread.

    def _read_until_closed(self) -> None:
        next_flush, flushed = Deadline(_FLUSH_SECONDS), threading.Event()
        flushed.set()
        with select.epoll() as self._poller:
            self._poller.register(self._wakeup, select.EPOLLIN)
            while not self._is_closed:
                ready = dict(self._poller.poll(_FLUSH_SECONDS / 5))
                if self._wakeup in ready:
                    os.eventfd_read(self._wakeup)
                    while not self._commands.empty():
                        self._commands.get()()
                    ready = dict(self._poller.poll(0))
                for descriptor in ready.keys() - {self._wakeup}:
                    self._read(descriptor)
                self._rounds += 1
                self._changed.notify_all()
                if next_flush.passed() and flushed.is_set():  # never two in the queue
                    next_flush = Deadline(_FLUSH_SECONDS)
                    flushed.clear()
                    for log in self._logs.values():
                        self._storage.submit(0, log.flush)
                    self._storage.submit(0, flushed.set)
            for descriptor in list(self._sources):
                self._remove(descriptor)
        for log in self._logs.values():
            self._storage.submit(0, log.close)

    def _begin(self, source: WorkerOutput, rank: int, header: bytes) -> None:
        source.rank = rank
        source.tail.clear()
        if rank not in self._logs:
            self._logs[rank] = files.open_log(self._run, rank)
        self._send(self._storage, rank, self._logs[rank].append, header)

    def _add(self, source: WorkerOutput, name: str, descriptor: int) -> None:
        self._sources[descriptor] = source, name
        self._poller.register(descriptor, select.EPOLLIN)

    def _read(self, descriptor: int) -> None:
        source, name = self._sources[descriptor]
        try:
            data = os.read(descriptor, _READ_BYTES)
        except OSError:
            data = b""
        if data:
            self._pass_on(source, name, data)
            return
        self._remove(descriptor)
        if source.is_piped and not source.open_streams:
            with contextlib.suppress(Exception):  # it is only a shortcut
                source.on_exit()

    def _remove(self, descriptor: int) -> None:
        source, name = self._sources.pop(descriptor)
        self._pass_on(source, name, END_MARK)
        self._poller.unregister(descriptor)
        os.close(descriptor)
        source.open_streams.discard(name)

    def _pass_on(self, source: WorkerOutput, name: str, data: bytes) -> None:
        rank, (logged, shown) = source.rank, source.lines[name].add(data)
        if name == "stderr":
            source.tail += logged
            del source.tail[:-_TAIL_BYTES]
        if logged:
            self._send(self._storage, rank, self._logs[rank].append, logged)
        if shown:
            self._send(self._screen, rank, functools.partial(_show, rank, name), shown)

    def _send(self, spool: Spool, rank: int, write: Callable[[bytes], object], data: bytes) -> None:
        if spool.has_room():
            self._dropping.discard((spool, rank))
        elif (spool, rank) in self._dropping:
            return
        else:
            self._dropping.add((spool, rank))
            data = b"[rankwise] output is missing here, as nothing more could be written\n"
        spool.submit(len(data), write, data)


def _show(rank: int, name: str, lines: bytes) -> None:
    write_text(getattr(sys, name), text.tagged(rank, lines))


_collectors: weakref.WeakKeyDictionary[ElasticWorkerGroup, OutputCollector]
_collectors = weakref.WeakKeyDictionary()


def collector_for(group: ElasticWorkerGroup, run: Location) -> OutputCollector:
    """The group's one collector, which closes when the group shuts down."""
    if group not in _collectors:
        collector = OutputCollector(run)
        group.after_shutdown.append(collector.close)
        _collectors[group] = collector
    return _collectors[group]
