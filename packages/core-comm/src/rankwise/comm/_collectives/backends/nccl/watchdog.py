"""NCCL has no timeout, and waits for a dead peer for ever. This thread aborts it.

An aborted kernel passes rubbish on, with which its peers' kernels may end as if all were well. So a
rank tells its peers before it aborts, and trusts a result only if it has heard of no failure since.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import torch

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.backends.nccl.handle import Handle
from rankwise.comm._collectives.backends.nccl.pending import Backlog, Pending
from rankwise.comm._collectives.calls import Call
from rankwise.comm._collectives.control.agreement import SILENCE_SECONDS, Agreement
from rankwise.comm._collectives.control.plane import ControlPlane
from rankwise.comm._collectives.control.watch import Absence
from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.platform import Gpu, now
from rankwise.comm.runtime.threads import SerialExecutor, wait_for_any

_CLOSE_SECONDS = 2.0
_HEAD_START_SECONDS = 0.2  # of the news of an abort, over the abort
_WAIT = Call(calls.DEVICE_WAIT)
_NAME = "rankwise-nccl"


class Watchdog:
    def __init__(self, mesh: ControlPlane, agreement: Agreement, gpu: Gpu) -> None:
        self._mesh, self._agreement, self._gpu = mesh, agreement, gpu
        self._handles: list[Handle] = []
        self._adopting = threading.Lock()
        self._has_closed = False
        self._streams = contextlib.ExitStack()
        self._backlog = Backlog(gpu)
        self._queued = self._trusted = 0  # counts of calls; the trusted are known to have worked
        # A replayed CUDA graph passes no call through here, and so may be waiting at any time.
        self.was_captured = False
        self._poller = SerialExecutor(f"{_NAME}-poller")
        self._polled = self._poller.submit(gpu.adopt_thread)
        self._woken, self._off_the_mesh = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=_NAME, daemon=True)
        self._thread.start()

    def adopt(self, handle: Handle) -> Handle:
        with self._adopting:
            self._handles.append(handle)
            if self._has_closed:
                handle.end(abort=True)
        return handle

    def borrow_stream(self) -> torch.cuda.Stream:
        """Until NCCL has ended, when no kernel waits there any more."""
        return self._streams.enter_context(self._gpu.own_stream())

    @contextlib.contextmanager
    def watching(self, pending: Pending) -> Iterator[None]:
        """Around calls into NCCL, which may block too. The block may set `pending.end`."""
        self._backlog.add(pending)
        try:
            yield
        except (RankwiseError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self._explained(error, pending) from error
        finally:
            pending.is_done = pending.is_done or pending.end is None
        self._queued += pending.end is not None

    def await_all(self) -> None:
        """Waits for the calls made so far, and raises if one may have failed."""
        if not threading.current_thread().name.startswith(_NAME):  # a finaliser runs anywhere
            for pending in self._backlog.unfinished():
                self.await_one(pending)
            if self._trusted != self._queued:
                self._check_news()

    def await_one(self, pending: Pending) -> None:
        start = now()
        while not self._backlog.poll(pending):
            self._mesh.check_open()
            # A small share of the wait so far: never late by much, and never busy for long.
            time.sleep(min((now() - start) / 64, PAUSE_SECONDS / 10))
        self._check_news()

    def stop(self) -> None:
        """Once the mesh has ended."""
        self._woken.set()
        if threading.current_thread() is not self._thread:
            self._off_the_mesh.wait(_CLOSE_SECONDS)
            # NCCL ends a communicator only once the graphs that captured it are freed.
            is_slow = self._mesh.broken or self.was_captured
            self._thread.join(0.0 if is_slow else 2 * _CLOSE_SECONDS)

    def _check_news(self) -> None:
        self._mesh.check(_WAIT, 0.0, (), list)

    def _run(self) -> None:
        try:
            while self._mesh.ending is None:
                self._look()
                self._woken.wait(PAUSE_SECONDS)
        except Exception as error:
            self._mesh.fail(error)
        finally:
            self._off_the_mesh.set()
            self._close()

    def _unfinished(self) -> list[Pending]:
        """Asks the GPU on another thread, so that this one is always free to abort."""
        if self._polled.done():
            self._polled.result()
            self._polled = self._poller.submit(self._poll)
        wait_for_any([self._polled], PAUSE_SECONDS)
        return self._backlog.unfinished()

    def _poll(self) -> None:
        self._backlog.poll_all()
        for handle in list(self._handles):
            handle.check()

    def _look(self) -> None:
        mesh, queued = self._mesh, self._queued
        self._agreement.show_presence(mesh.links, force=True)
        mesh.catch_up()
        idle = Pending(_WAIT, list(mesh.links))
        try:
            unfinished = self._unfinished()
        except Exception as error:  # CuPy turns a status that it doesn't know into a KeyError
            raise self._explained(error, next(iter(self._backlog.unfinished()), idle)) from error
        if self.was_captured:
            mesh.check(_WAIT, idle.since, idle.peers, lambda: self._dead(idle.peers))
        if self._trusted != queued:
            self._check_news()
            self._trusted = self._trusted if unfinished else queued
        oldest: dict[tuple[int, ...], Pending] = {}  # each stands for those like it
        for pending in unfinished:
            oldest.setdefault((pending.lane, *pending.peers), pending)
        for pending in oldest.values():
            self._judge(pending)

    def _judge(self, pending: Pending) -> None:
        mesh, call, since = self._mesh, pending.call, self._backlog.waiting_since(pending)
        silent = self._agreement.silent

        def missing() -> list[int]:
            # A peer that has left finished its calls first, but may never have made a `recv`.
            return [
                peer
                for peer in silent(() if pending.is_done else pending.peers)
                if call.kind == calls.SEND or mesh.links[peer].fate is not Absence.LEFT
            ]

        mesh.check(call, since, pending.peers, missing)
        if now() - since >= mesh.timeout + SILENCE_SECONDS and not pending.is_done:
            late = pending.peers if call.kind in (calls.SEND, calls.RECV) else silent(pending.peers)
            raise mesh.timed_out(call, list(late))

    def _dead(self, peers: Sequence[int]) -> list[int]:
        return [peer for peer in peers if self._mesh.links[peer].fate is Absence.DIED]

    def _explained(self, error: Exception, pending: Pending) -> Exception:
        """Raises the cause, if the mesh knows it."""
        self._agreement.diagnose(pending.call, pending.peers)
        return RankwiseError(
            f"NCCL failed on rank {self._mesh.rank} in {pending.call}: {error!r}; "
            "run with NCCL_DEBUG=WARN to see why"
        )

    def _close(self) -> None:
        if self._mesh.broken:
            time.sleep(_HEAD_START_SECONDS)
        else:
            grace = Deadline(_CLOSE_SECONDS)
            with contextlib.suppress(Exception):  # what is then left unfinished is aborted
                while self._unfinished() and not grace.passed():
                    time.sleep(PAUSE_SECONDS / 10)
        self._poller.stop()
        with self._adopting:
            self._has_closed = True
            abort = self._mesh.broken or bool(self._backlog.unfinished())
            endings = [handle.end(abort) for handle in self._handles]
        for ending in endings:
            ending.join()
        self._backlog.clear()  # only now is no kernel using their tensors
        self._streams.close()
