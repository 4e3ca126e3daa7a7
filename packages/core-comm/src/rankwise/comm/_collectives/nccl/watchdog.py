"""NCCL has no timeout, and waits for a dead peer for ever. This thread aborts it."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.agreement import SILENCE_SECONDS, Agreement
from rankwise.comm._collectives.calls import Call
from rankwise.comm._collectives.mesh import Mesh
from rankwise.comm._collectives.nccl.handle import Handle
from rankwise.comm._collectives.watch import Absence
from rankwise.comm._errors import RankwiseError
from rankwise.comm._gpus import Gpu
from rankwise.comm._waiting import PAUSE_SECONDS, Deadline

_CLOSE_SECONDS = 2.0
_WAIT = Call(calls.DEVICE_WAIT)


@dataclass(eq=False)
class Pending:
    """A call that is being queued, or that the GPU has yet to finish."""

    call: Call
    peers: Sequence[int]
    tensors: Sequence[Tensor] = ()  # held, so that their memory isn't reused
    since: float = field(default_factory=time.monotonic)
    end: torch.cuda.Event | None = None
    is_settled: bool = False

    def is_done(self) -> bool:
        if not self.is_settled and self.end is not None and self.end.query():
            self.is_settled, self.tensors = True, ()
        return self.is_settled


class Watchdog:
    def __init__(self, mesh: Mesh, agreement: Agreement, gpu: Gpu) -> None:
        self._mesh, self._agreement, self._gpu = mesh, agreement, gpu
        self._handles: list[Handle] = []
        self._pending: collections.deque[Pending] = collections.deque()
        self._lock = threading.Lock()
        self._progress_at = 0.0
        self._has_closed = False
        # A replayed CUDA graph passes no call through here, and so may be waiting at any time.
        self.was_captured = False
        self._woken, self._off_the_mesh = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="rankwise-nccl", daemon=True)
        self._thread.start()

    def adopt(self, handle: Handle) -> Handle:
        with self._lock:
            self._handles.append(handle)
            if self._has_closed:
                handle.end(abort=True)
        return handle

    @contextlib.contextmanager
    def watching(self, pending: Pending) -> Iterator[None]:
        """Around calls into NCCL, which may block too. The block may set `pending.end`."""
        with self._lock:
            while self._pending and self._pending[0].is_done():
                self._pending.popleft()
                self._progress_at = pending.since
            self._pending.append(pending)
        try:
            yield
        except (RankwiseError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self._explained(error, pending) from error
        finally:
            pending.is_settled = pending.is_settled or pending.end is None

    def await_all(self) -> None:
        """Waits for the calls made so far."""
        with self._lock:
            pending = list(self._pending)
        for each in pending:
            self.await_one(each)

    def await_one(self, pending: Pending) -> None:
        start = time.monotonic()
        while not pending.is_done():
            self._mesh.check_open()
            # A small share of the wait so far: never late by much, and never busy for long.
            time.sleep(min((time.monotonic() - start) / 64, PAUSE_SECONDS / 10))
        self._mesh.check_open()  # an aborted call ends too, and leaves rubbish

    def stop(self) -> None:
        """Once the mesh has ended."""
        self._woken.set()
        if threading.current_thread() is not self._thread:
            self._off_the_mesh.wait(_CLOSE_SECONDS)
            self._thread.join(0.0 if self._mesh.broken else 2 * _CLOSE_SECONDS)

    def _run(self) -> None:
        try:
            self._gpu.adopt_thread()
            while self._mesh.ending is None:
                self._look()
                self._woken.wait(PAUSE_SECONDS)
        except Exception as error:
            self._mesh.fail(error)
        finally:
            self._off_the_mesh.set()
            self._close()

    def _look(self) -> None:
        mesh = self._mesh
        self._agreement.show_presence(mesh.links, force=True)
        mesh.catch_up()
        unfinished = self._unfinished()
        idle = Pending(_WAIT, list(mesh.links))
        try:
            for handle in list(self._handles):
                handle.check()
        except Exception as error:  # CuPy turns a status that it doesn't know into a KeyError
            raise self._explained(error, next(iter(unfinished), idle)) from error
        if self.was_captured:
            mesh.check(_WAIT, idle.since, idle.peers, lambda: self._dead(idle.peers))
        oldest: dict[tuple[int, ...], Pending] = {}  # each stands for those like it
        for pending in unfinished:
            oldest.setdefault((pending.call.kind, *pending.peers), pending)
        for pending in oldest.values():
            self._judge(pending)

    def _unfinished(self) -> list[Pending]:
        with self._lock:
            unfinished = [each for each in self._pending if not each.is_done()]
            if len(unfinished) < len(self._pending):
                self._pending, self._progress_at = collections.deque(unfinished), time.monotonic()
        return unfinished

    def _judge(self, pending: Pending) -> None:
        mesh, call = self._mesh, pending.call

        def missing() -> list[int]:
            # A peer that has left finished its calls first, but may never have made a `recv`.
            return [
                peer
                for peer in self._agreement.silent(() if pending.is_done() else pending.peers)
                if call.kind == calls.SEND or mesh.links[peer].fate is not Absence.LEFT
            ]

        since = max(pending.since, self._progress_at)
        if not pending.is_done():
            mesh.check(call, since, pending.peers, missing)
        if time.monotonic() - since >= mesh.timeout + SILENCE_SECONDS and not pending.is_done():
            late = pending.peers if call.kind == calls.SEND else ()
            raise mesh.timed_out(call, self._agreement.silent(pending.peers) or list(late))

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
        grace = Deadline(0.0 if self._mesh.broken else _CLOSE_SECONDS)
        while not grace.passed() and self._unfinished():
            time.sleep(PAUSE_SECONDS / 10)
        with self._lock:
            self._has_closed = True
            abort = self._mesh.broken or bool(self._pending)
            endings = [handle.end(abort) for handle in self._handles]
        for ending in endings:
            ending.join()
        self._pending = collections.deque()  # only now is no kernel using their tensors
