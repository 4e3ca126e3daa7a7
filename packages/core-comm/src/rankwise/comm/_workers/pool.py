"""A worker in each of a request's slots, any of which can be replaced."""

import atexit
import itertools
import os
import threading

from rankwise.comm import _gpus
from rankwise.comm._workers import ray_runtime
from rankwise.comm._workers.link import Launch
from rankwise.comm._workers.local import LocalLaunch
from rankwise.comm._workers.ray_launch import RayLaunch
from rankwise.comm._workers.request import Request, choose_launcher
from rankwise.comm._workers.worker import Worker


class Pool:
    def __init__(self, request: Request, launcher: str) -> None:
        local_gpus = _gpus.local_ids() if request.gpus else []
        self.launcher = choose_launcher(launcher, request, ray_runtime.is_in_use(), local_gpus)
        self.launch: Launch = (RayLaunch if self.launcher == "ray" else LocalLaunch)(request)
        self.workers: list[Worker] = []  # by slot; some may still be starting
        self.object_keys = itertools.count()
        self._owner = os.getpid()
        self._stopping = threading.Lock()
        atexit.register(self.shutdown)
        try:
            for slot in range(request.count):
                self.workers.append(Worker(self.launch.start(slot), slot))
        except BaseException:
            self.shutdown()
            raise

    def replace(self, worker: Worker) -> None:
        slot = self.workers.index(worker)
        worker._end(at_once=True)
        self.workers[slot] = Worker(self.launch.start(slot), slot)

    def shutdown(self) -> None:
        if os.getpid() != self._owner or not self._stopping.acquire(blocking=False):
            return
        atexit.unregister(self.shutdown)
        for worker in self.workers:
            worker._end(at_once=False)
        self.launch.close()
        for worker in self.workers:
            worker._join()
