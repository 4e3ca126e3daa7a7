"""The `ray` launcher: one actor for each worker, reserved together in a placement group."""

import os
from collections.abc import Sequence
from typing import Any

from rankwise.comm._channels.codec import snapshot
from rankwise.comm._errors import RankwiseError
from rankwise.comm._process import kill_when_this_process_ends
from rankwise.comm._waiting import Deadline
from rankwise.comm._workers import ray_runtime, resident
from rankwise.comm._workers.link import LinkBroken, Request

PLACEMENT_SECONDS = 60.0
# A bundle can't be empty, and workers that ask for nothing should fit anywhere.
_TOKEN_RESOURCES = {"CPU": 0.001}


class RankwiseWorker:
    def __init__(self) -> None:
        # Its children go with it, even if Ray is no longer there to see to that.
        if os.getpgrp() != os.getpid():
            os.setpgrp()
        kill_when_this_process_ends(-os.getpid())

    def answer(self, request: list[bytearray]) -> list[bytearray]:
        return resident.answer(snapshot(request))  # Ray turns bytearrays into bytes


class RayLaunch:
    def __init__(self, request: Request) -> None:
        self._ray = ray = ray_runtime.connect()
        self._job = self._current_job()
        bundle = {name: n for name, n in request.resources.items() if n} or _TOKEN_RESOURCES
        selectors = [dict(labels) for labels in request.labels] if request.labels else None
        self._actors: list[Any] = []
        self._placement = ray.util.placement_group(
            [bundle] * request.count, request.strategy, bundle_label_selector=selectors
        )
        try:
            self._await_placement(request, bundle)
            actor_class = ray.remote(RankwiseWorker)
            for index in range(request.count):
                self._actors.append(actor_class.options(**self._options(bundle, index)).remote())
        except BaseException:
            self.stop([])
            raise

    def _await_placement(self, request: Request, bundle: dict[str, float]) -> None:
        deadline = Deadline(PLACEMENT_SECONDS)
        # In short waits, because Ray's doesn't stop for Ctrl-C.
        while not self._placement.wait(timeout_seconds=1):
            if deadline.passed():
                free = self._ray.available_resources()
                labels = f" on nodes labelled {request.labels}" if request.labels else ""
                raise RankwiseError(
                    f"Ray found no room in {PLACEMENT_SECONDS:g} s for {request.count} workers "
                    f"with {bundle} each, placed {request.strategy}{labels}. Free in the cluster: "
                    f"{ {name: free.get(name, 0) for name in bundle} }; add nodes or ask for less"
                )

    def _options(self, bundle: dict[str, float], index: int) -> dict[str, Any]:
        others = dict(bundle)
        strategies = self._ray.util.scheduling_strategies
        return {
            "num_cpus": others.pop("CPU", 0),
            "num_gpus": others.pop("GPU", 0),
            "memory": others.pop("memory", None),
            "resources": others,
            "scheduling_strategy": strategies.PlacementGroupSchedulingStrategy(
                self._placement, index
            ),
        }

    def exchange(self, index: int, request: list[bytearray]) -> list[bytearray]:
        if self._current_job() != self._job:
            raise LinkBroken("ended when Ray was shut down")
        try:
            reply = self._ray.get(self._actors[index].answer.remote(request))
        except self._ray.exceptions.RayError as error:
            raise LinkBroken(f"died (Ray reports {type(error).__name__})") from error
        return snapshot(reply)

    def _current_job(self) -> tuple[str, str] | None:
        if not self._ray.is_initialized():
            return None
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def stop(self, busy: Sequence[int]) -> None:
        if self._current_job() == self._job:
            for actor in self._actors:
                self._ray.kill(actor)
            self._ray.util.remove_placement_group(self._placement)
