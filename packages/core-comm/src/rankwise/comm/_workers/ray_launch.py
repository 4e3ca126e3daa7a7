"""The `ray` launcher: an actor for each worker, as a rule in a bundle of a placement group.

A bundle outlives its actor, and Ray moves it if its node dies, so a replacement has a place.
"""

import os
from typing import Any

from rankwise.comm import _gpus
from rankwise.comm._channels.codec import snapshot
from rankwise.comm._errors import UnplaceableError
from rankwise.comm._process import kill_when_this_process_ends
from rankwise.comm._workers import feasibility, ray_runtime, resident
from rankwise.comm._workers.link import LinkBroken, frozen
from rankwise.comm._workers.ray_freezes import FreezeWatch
from rankwise.comm._workers.request import Request

# A bundle can't be empty, and workers that ask for nothing should fit anywhere.
_TOKEN_RESOURCES = {"CPU": 0.001}
_ANY_BUNDLE = -1
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dri", "/dev/dxg")  # NVIDIA, AMD, Intel, WSL


class RankwiseWorker:
    def __init__(self) -> None:
        # Its children go with it, even if Ray is no longer there to see to that.
        if os.getpgrp() != os.getpid():
            os.setpgrp()
        kill_when_this_process_ends(-os.getpid())

    def whereabouts(self) -> tuple[str, int]:
        return ray_runtime.load().get_runtime_context().get_node_id(), os.getpid()

    def answer(self, request: list[bytearray]) -> list[bytearray]:
        return resident.answer(snapshot(request))  # Ray turns bytearrays into bytes


def _connect_for(request: Request) -> Any:
    """On a cluster of our own, workers that have no place now would wait for one for ever."""
    is_new = ray_runtime.would_start_cluster()
    if is_new and (problem := feasibility.before_starting(request, _may_have_gpu())):
        raise UnplaceableError(problem)
    ray = ray_runtime.connect()
    node = ray_runtime.private_node()
    if node and (problem := feasibility.on_one_node(request, node["Resources"], node["Labels"])):
        if is_new:
            ray.shutdown()  # or a corrected request would be sent there too
        raise UnplaceableError(problem)
    return ray


def _may_have_gpu() -> bool:
    """Ray also finds GPUs that this torch can't use, and takes resources from a variable."""
    return bool(
        _gpus.local_ids()
        or any(map(os.path.exists, _GPU_DEVICES))
        or os.environ.get("RAY_OVERRIDE_RESOURCES")
    )


class RayLaunch:
    def __init__(self, request: Request) -> None:
        self.ray = ray = _connect_for(request)
        self._request, self._job = request, self._current_job()
        self._actor_class = ray.remote(RankwiseWorker)
        self._resources = {name: n for name, n in request.resources.items() if n}
        self._group: Any = None
        self._owns_group = False
        if ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
            self._group = ray.util.get_current_placement_group()
        elif request.together:
            self._resources = self._resources or _TOKEN_RESOURCES
            selectors = list(map(request.labels_of, range(request.count)))
            self._group = ray.util.placement_group(
                [self._resources] * request.count,
                request.strategy,
                bundle_label_selector=selectors if any(selectors) else None,
            )
            self._owns_group = True

    def start(self, slot: int) -> "_RayLink":
        others = dict(self._resources)
        strategy: Any = "SPREAD" if self._request.strategy == "SPREAD" else "DEFAULT"
        if self._group is not None:
            strategy = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                self._group, slot if self._owns_group else _ANY_BUNDLE
            )
        actor = self._actor_class.options(
            num_cpus=others.pop("CPU", 0),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None),
            resources=others,
            scheduling_strategy=strategy,
            label_selector=None if self._owns_group else self._request.labels_of(slot) or None,
        ).remote()
        return _RayLink(self, actor, self._request.timeout)

    def shortage(self) -> str | None:
        request, group = self._request, self._group
        labels = f" on nodes labelled {request.labels}" if request.labels else ""
        asked = f"{request.count} workers with {self._resources} each{labels} are asked for"
        if group is not None and not self._owns_group:
            return f"{asked}, in a placement group of {group.bundle_specs}"
        if group is not None and self.ray.util.placement_group_table(group)["state"] == "CREATED":
            return None
        if misspelt := feasibility.misspelling(request, self.ray.cluster_resources()):
            return misspelt
        total, free = (
            {name: amounts.get(name, 0) for name in self._resources}
            for amounts in (self.ray.cluster_resources(), self.ray.available_resources())
        )
        nodes = sum(node["Alive"] for node in self.ray.nodes())
        return (
            f"{asked}, placed {request.strategy}, and the cluster has {total} on {nodes} nodes, "
            f"of which {free} is free"
        )

    def _current_job(self) -> tuple[str, str] | None:
        if not self.ray.is_initialized():
            return None
        context = self.ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def is_connected(self) -> bool:
        """After `ray.shutdown()`, any call to Ray would start a new cluster."""
        return self._current_job() == self._job

    def close(self) -> None:
        if self._owns_group and self.is_connected():
            self.ray.util.remove_placement_group(self._group)


class _RayLink:
    def __init__(self, launch: RayLaunch, actor: Any, timeout: float) -> None:
        self._launch, self._ray, self._actor = launch, launch.ray, actor
        self._whereabouts, self._timeout = actor.whereabouts.remote(), timeout

    def exchange(self, request: list[bytearray]) -> list[bytearray]:
        self._check_connected()
        reply = self._actor.answer.remote(request)
        watch = FreezeWatch(self._ray, self._whereabouts, self._timeout)
        while True:
            try:
                return snapshot(self._ray.get(reply, timeout=watch.interval))
            except self._ray.exceptions.GetTimeoutError:
                self._check_connected()
            except self._ray.exceptions.RayError as error:
                raise LinkBroken(f"died (Ray reports: {' '.join(str(error).split())})") from error
            if watch.is_frozen():
                self.end(at_once=True)
                raise LinkBroken(frozen(self._timeout))

    def _check_connected(self) -> None:
        if not self._launch.is_connected():
            raise LinkBroken("ended when Ray was shut down")

    def end(self, at_once: bool) -> None:
        if self._launch.is_connected():
            self._ray.kill(self._actor)
