"""The thread that aborts NCCL, which has no timeout and would wait for a dead peer for ever.

An aborted kernel passes garbage on, and its peers' kernels may then finish as if all were well. So
a rank tells its peers before it aborts, and trusts a result only if no failure was reported since.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import torch

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.backends.nccl.handle import NcclHandle
from rankwise.comm._collectives.backends.nccl.pending import PendingCall, PendingCalls
from rankwise.comm._collectives.calls import Call
from rankwise.comm._collectives.control.agreement import SILENCE_SECONDS, Agreement
from rankwise.comm._collectives.control.plane import ControlPlane
from rankwise.comm._collectives.control.watch import PeerExit
from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.platform import Gpu, now
from rankwise.comm.runtime.threads import SerialExecutor, wait_for_any

_CLOSE_SECONDS = 2.0
_HEAD_START_SECONDS = 0.2  # time for the peers to hear of an abort before it happens
_WAIT = Call(calls.DEVICE_WAIT)
_NAME = "rankwise-nccl"


class NcclWatchdog:
    def __init__(self, control: ControlPlane, agreement: Agreement, gpu: Gpu) -> None:
        self._control, self._agreement, self._gpu = control, agreement, gpu
        self._handles: list[NcclHandle] = []
        self._adopting = threading.Lock()
        self._has_closed = False
        self._streams = contextlib.ExitStack()
        self._pending = PendingCalls(gpu)
        self._queued = self._trusted = 0  # calls queued, and calls known to have worked
        # The watchdog doesn't see a CUDA graph's replays, so one may be waiting at any time.
        self.was_captured = False
        self._poller = SerialExecutor(f"{_NAME}-poller")
        self._polled = self._poller.submit(gpu.adopt_thread)
        self._woken, self._loop_ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=_NAME, daemon=True)
        self._thread.start()

    def adopt(self, handle: NcclHandle) -> NcclHandle:
        with self._adopting:
            self._handles.append(handle)
            if self._has_closed:
                handle.end(abort=True)
        return handle

    def borrow_stream(self) -> torch.cuda.Stream:
        """An exclusive stream, held until NCCL is closed and no kernel can be waiting on it."""
        return self._streams.enter_context(self._gpu.own_stream())

    @contextlib.contextmanager
    def watching(self, pending: PendingCall) -> Iterator[None]:
        """Wraps calls into NCCL, which may block too. The block may set `pending.end`."""
        self._pending.add(pending)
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
            for pending in self._pending.unfinished():
                self.await_one(pending)
            if self._trusted != self._queued:
                self._check_peers()

    def await_one(self, pending: PendingCall) -> None:
        start = now()
        while not self._pending.poll(pending):
            self._control.check_open()
            # Sleep for a fraction of the wait so far, which keeps both latency and CPU use low.
            time.sleep(min((now() - start) / 64, PAUSE_SECONDS / 10))
        self._check_peers()

    def stop(self) -> None:
        """Call this after the control plane has ended."""
        self._woken.set()
        if threading.current_thread() is not self._thread:
            self._loop_ended.wait(_CLOSE_SECONDS)
            # NCCL ends a communicator only once the graphs that captured it are freed.
            is_slow = self._control.broken or self.was_captured
            self._thread.join(0.0 if is_slow else 2 * _CLOSE_SECONDS)

    def _check_peers(self) -> None:
        self._control.check(_WAIT, 0.0, (), list)

    def _run(self) -> None:
        try:
            while self._control.closed_reason is None:
                self._check_all()
                self._woken.wait(PAUSE_SECONDS)
        except Exception as error:
            self._control.fail(error)
        finally:
            self._loop_ended.set()
            self._close()

    def _unfinished(self) -> list[PendingCall]:
        """Polls the GPU on another thread, so that the watchdog is always free to abort."""
        if self._polled.done():
            self._polled.result()
            self._polled = self._poller.submit(self._poll)
        wait_for_any([self._polled], PAUSE_SECONDS)
        return self._pending.unfinished()

    def _poll(self) -> None:
        self._pending.poll_all()
        for handle in list(self._handles):
            handle.check()

    def _check_all(self) -> None:
        control, queued = self._control, self._queued
        self._agreement.send_heartbeats(control.connections, force=True)
        control.catch_up()
        idle = PendingCall(_WAIT, list(control.connections))
        try:
            unfinished = self._unfinished()
        except Exception as error:  # CuPy turns a status that it doesn't know into a KeyError
            raise self._explained(error, next(iter(self._pending.unfinished()), idle)) from error
        if self.was_captured:
            control.check(_WAIT, idle.since, idle.peers, lambda: self._dead(idle.peers))
        if self._trusted != queued:
            self._check_peers()
            self._trusted = self._trusted if unfinished else queued
        oldest: dict[tuple[int, ...], PendingCall] = {}  # one for each queue and set of peers
        for pending in unfinished:
            oldest.setdefault((pending.queue, *pending.peers), pending)
        for pending in oldest.values():
            self._check_call(pending)

    def _check_call(self, pending: PendingCall) -> None:
        control, call, since = self._control, pending.call, self._pending.waiting_since(pending)
        silent = self._agreement.silent

        def missing() -> list[int]:
            # A peer that has left finished its calls first, but may never have made a `recv`.
            return [
                peer
                for peer in silent(() if pending.is_done else pending.peers)
                if call.kind == calls.SEND or control.connections[peer].status is not PeerExit.LEFT
            ]

        control.check(call, since, pending.peers, missing)
        if now() - since >= control.timeout + SILENCE_SECONDS and not pending.is_done:
            late = pending.peers if call.kind in (calls.SEND, calls.RECV) else silent(pending.peers)
            raise control.timed_out(call, list(late))

    def _dead(self, peers: Sequence[int]) -> list[int]:
        return [peer for peer in peers if self._control.connections[peer].status is PeerExit.DIED]

    def _explained(self, error: Exception, pending: PendingCall) -> Exception:
        """Raises the peer's failure that explains `error`, if any. Else returns a general error."""
        self._agreement.diagnose(pending.call, pending.peers)
        return RankwiseError(
            f"NCCL failed on rank {self._control.rank} in {pending.call}: {error!r}; "
            "run with NCCL_DEBUG=WARN to see why"
        )

    def _close(self) -> None:
        if self._control.broken:
            time.sleep(_HEAD_START_SECONDS)
        else:
            grace = Deadline(_CLOSE_SECONDS)
            with contextlib.suppress(Exception):  # what is then left unfinished is aborted
                while self._unfinished() and not grace.passed():
                    time.sleep(PAUSE_SECONDS / 10)
        self._poller.stop()
        with self._adopting:
            self._has_closed = True
            abort = self._control.broken or bool(self._pending.unfinished())
            closers = [handle.end(abort) for handle in self._handles]
        for closer in closers:
            closer.join()
        self._pending.clear()  # only now is no kernel using their tensors
        self._streams.close()
