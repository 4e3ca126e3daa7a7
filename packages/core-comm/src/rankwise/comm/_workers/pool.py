"""A worker in each of a request's slots, any of which can be replaced."""

import atexit
import itertools
import os
import queue
import threading

from rankwise.comm import _gpus
from rankwise.comm._environment import explaining_shortages, prepare_process
from rankwise.comm._serial import start_call
from rankwise.comm._workers import ray_runtime
from rankwise.comm._workers.link import Launch
from rankwise.comm._workers.local import LocalLaunch
from rankwise.comm._workers.ray_launch import RayLaunch
from rankwise.comm._workers.request import Request, choose_launcher
from rankwise.comm._workers.worker import Worker


class Pool:
    @explaining_shortages()
    def __init__(self, request: Request, launcher: str) -> None:
        prepare_process()
        local_gpus = _gpus.local_ids() if request.gpus else []
        self.launcher = choose_launcher(launcher, request, ray_runtime.is_in_use(), local_gpus)
        self.launch: Launch = (RayLaunch if self.launcher == "ray" else LocalLaunch)(request)
        self.workers: list[Worker] = []  # by slot; some may still be starting
        self.object_keys = itertools.count()
        self._owner, self._interrupt_kills = os.getpid(), request.interrupt_kills
        # On a thread, so that Ctrl-C can't leave it half done. None can be started at exit.
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopper: int | None = None
        self._stopped = start_call("rankwise-pool", self._stop_when_told)
        try:
            atexit.register(self.shutdown)
            for slot in range(request.count):
                self.workers.append(self._start(slot))
        except BaseException:
            self.shutdown()
            raise

    @explaining_shortages()
    def replace(self, worker: Worker) -> None:
        slot = self.workers.index(worker)
        worker._end(at_once=True)
        self.workers[slot] = self._start(slot)

    def _start(self, slot: int) -> Worker:
        return Worker(self.launch.start(slot), slot, self._interrupt_kills)

    def shutdown(self) -> None:
        # The garbage collector may run a finaliser that calls this on any thread.
        if os.getpid() != self._owner or threading.get_ident() == self._stopper:
            return
        self._stop.put(None)
        self._stopped.result()
        for worker in self.workers:
            worker._join()

    def _stop_when_told(self) -> None:
        self._stop.get()
        self._stopper = threading.get_ident()
        try:
            for worker in self.workers:
                worker._end(at_once=False)
            self.launch.close()
        finally:
            self._stopper = None  # a later thread may get this id
        atexit.unregister(self.shutdown)
