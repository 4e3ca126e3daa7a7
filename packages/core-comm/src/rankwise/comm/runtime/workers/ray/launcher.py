"""The `ray` launcher: an actor for each worker, usually in a bundle of a placement group.

A bundle outlives its actor, and Ray moves it if its node dies, so a replacement has a place.
"""

import contextlib
import importlib
import os
import traceback
from typing import Any

from rankwise.comm._errors import SetupError
from rankwise.comm.runtime.channels import (
    Peer,
    Reader,
    Writer,
    decode,
    open_reader,
    open_writer,
    snapshot,
)
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.platform import (
    Place,
    has_gpu_driver,
    kill_when_this_process_ends,
    local_gpu_ids,
)
from rankwise.comm.runtime.version import check_version, version_probe
from rankwise.comm.runtime.workers import rpc
from rankwise.comm.runtime.workers.launcher import WorkerGone, frozen
from rankwise.comm.runtime.workers.local.framing import recv_frames, send_frames
from rankwise.comm.runtime.workers.ray import direct, feasibility, ray_runtime
from rankwise.comm.runtime.workers.ray.freeze_detector import FreezeDetector
from rankwise.comm.runtime.workers.ray.group_cleaner import start_cleaner
from rankwise.comm.runtime.workers.request import WorkerRequest

# A bundle can't be empty, and workers that ask for nothing should fit anywhere.
_TOKEN_RESOURCES = {"CPU": 0.001}
_ANY_BUNDLE = -1
# Once an actor's channel has broken, how long Ray gets to say why.
_REPORT_SECONDS = 2.0


def _actor_class() -> type:
    """The class is pickled by value, so a node with another version can start it and say so."""

    class RankwiseWorker:
        def prepare(self) -> tuple[str, int]:
            return importlib.import_module(__name__)._prepare_actor()  # type: ignore[no-any-return]

        def answer(self, request: list[bytearray]) -> object:
            return importlib.import_module(__name__)._answer(request)

        def serve(self, *arguments: object) -> None:
            importlib.import_module(__name__).direct.serve(*arguments)

    return RankwiseWorker


def _prepare_actor() -> tuple[str, int]:
    """Returns the actor's node id and pid."""
    # The actor's children die with it, even if Ray is no longer there to kill them.
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    kill_when_this_process_ends(-os.getpid())
    return ray_runtime.node_and_pid()


def _answer(request: list[bytearray]) -> list[bytearray]:
    return rpc.answer(snapshot(request))  # Ray turns bytearrays into bytes


def _connect_for(request: WorkerRequest) -> Any:
    """Connects to Ray. No node can join a private cluster, so refuses what doesn't fit on it."""
    is_new = ray_runtime.would_start_cluster()
    if is_new and (problem := feasibility.before_starting(request, _may_have_gpu())):
        raise SetupError(problem)
    ray = ray_runtime.connect()
    node = ray_runtime.private_node()
    if node and (problem := feasibility.on_one_node(request, node["Resources"], node["Labels"])):
        if is_new:
            ray.shutdown()  # or a corrected request would use this cluster too
        raise SetupError(problem)
    return ray


def _may_have_gpu() -> bool:
    """Ray also finds GPUs that this torch can't use, and takes resources from a variable."""
    return bool(local_gpu_ids() or has_gpu_driver() or os.environ.get("RAY_OVERRIDE_RESOURCES"))


def _has_room(group: Any, held: dict[str, float]) -> bool:
    """Whether the placement group has more than its task holds. A trial of Tune's may not."""
    first, *others = group.bundle_specs
    return bool(others) or any(first[name] > held.get(name, 0) for name in first)


class RayLauncher:
    def __init__(self, request: WorkerRequest) -> None:
        self.ray = ray = _connect_for(request)
        self._request, self._job = request, self._current_job()
        self._actor_class = ray.remote(_actor_class())
        self._resources = {name: n for name, n in request.resources.items() if n}
        self._group: Any = None
        self._owns_group = False
        self._cleaner: Any = None
        context = ray.get_runtime_context()
        if context.should_capture_child_tasks_in_placement_group:
            group = ray.util.get_current_placement_group()
            # Otherwise use no group: a new one would outlive a task that is killed, as trials are.
            is_strict = request.strategy.startswith("STRICT")
            if is_strict or _has_room(group, context.get_assigned_resources()):
                self._group = group
        elif request.gang:
            self._resources = self._resources or _TOKEN_RESOURCES
            selectors = list(map(request.labels_of, range(request.count)))
            self._group = ray.util.placement_group(
                [self._resources] * request.count,
                request.strategy,
                bundle_label_selector=selectors if any(selectors) else None,
            )
            self._owns_group = True
            self._cleaner = start_cleaner(ray, self._group)

    def start(self, slot: int) -> "_RayConnection":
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
            runtime_env=dict(self._request.runtime_env or {}) or None,
        ).remote()
        return _RayConnection(self, actor, self._request.timeout)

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
            if self._cleaner is not None:
                self.ray.kill(self._cleaner)


class _RayConnection:
    """Keeps none of Ray's references once it has ended, not even in an error's traceback.

    The garbage collector would drop them on any thread, and if that happens during
    `ray.shutdown()`, Ray ends the process.
    """

    def __init__(self, launcher: RayLauncher, actor: Any, timeout: float) -> None:
        self._launcher, self._ray, self._timeout = launcher, launcher.ray, timeout
        version = actor.__ray_call__.remote(version_probe())
        self._references: tuple[Any, Any, Any] | None = actor, version, actor.prepare.remote()
        self._is_checked = False
        self._place: Place | None = None  # the actor's, if calls are to bypass Ray
        self._serving: Any = None  # the task in which it takes such calls
        self._replies: Reader | None = None
        self._requests: Writer | None = None

    def bypass_ray(self, place: Place) -> None:
        self._place = place

    def exchange(self, request: list[bytearray]) -> list[bytearray]:
        try:
            return self._exchange(request)
        except Exception as error:
            for each in filter(None, (error, error.__context__)):
                traceback.clear_frames(each.__traceback__)
            raise

    def _exchange(self, request: list[bytearray]) -> list[bytearray]:
        self._check_connected()
        if (references := self._references) is None:
            raise WorkerGone("was killed")
        actor, version, location = references
        if not self._is_checked:
            check_version("a Ray worker", *self._await(version, location))
            self._is_checked = True
            self._await(location, location)  # raises if `prepare` failed
            self._check_connected()
        if self._place is None:
            return snapshot(self._await(actor.answer.remote(request), location))
        try:
            return self._exchange_directly(request, actor, location, self._place)
        except ConnectionError:
            self._check_serving(_REPORT_SECONDS)
            raise WorkerGone("died or can't be reached") from None
        finally:
            if self._references is None:  # `end` came meanwhile
                self._drop_channels()

    def _exchange_directly(
        self, request: list[bytearray], actor: Any, location: Any, place: Place
    ) -> list[bytearray]:
        detector = FreezeDetector(self._ray, location, self._timeout)
        next_probe = Deadline(detector.interval)

        def check() -> None:
            nonlocal next_probe
            self._check_serving(0.0)
            if next_probe.passed():
                next_probe = Deadline(detector.interval)
                self._kill_if_frozen(detector)

        peer = Peer(-1, "the actor")
        if self._replies is None:
            here = Place.here()
            self._replies = reader = open_reader(peer, here, place)
            self._serving = actor.serve.remote(reader.address, place, here)
        if self._requests is None:
            address = decode(direct.take(self._replies, check))
            with direct.as_connection_error():
                self._requests = open_writer(peer, address)
        stream = direct.ChannelStream(self._replies, self._requests, check)
        send_frames(stream, request)
        return recv_frames(stream)

    def _check_serving(self, seconds: float) -> None:
        self._check_connected()
        if self._references is None or (serving := self._serving) is None:
            raise WorkerGone("was killed")
        try:
            with contextlib.suppress(self._ray.exceptions.GetTimeoutError):
                self._ray.get(serving, timeout=seconds)
        except self._ray.exceptions.RayError as error:
            raise _died(error) from error

    def _await(self, reply: Any, location: Any) -> Any:
        detector = FreezeDetector(self._ray, location, self._timeout)
        while True:
            try:
                return self._ray.get(reply, timeout=detector.interval)
            except self._ray.exceptions.GetTimeoutError:
                self._check_connected()
            except self._ray.exceptions.RayError as error:
                raise _died(error) from error
            self._kill_if_frozen(detector)

    def _kill_if_frozen(self, detector: FreezeDetector) -> None:
        if detector.is_frozen():
            self.end(at_once=True)
            raise WorkerGone(frozen(self._timeout))

    def _check_connected(self) -> None:
        if not self._launcher.is_connected():
            raise WorkerGone("ended when Ray was shut down")

    def end(self, at_once: bool) -> None:
        if (references := self._references) is not None and self._launcher.is_connected():
            self._ray.kill(references[0])
        self._references = None
        self._drop_channels()

    def _drop_channels(self) -> None:
        self._serving = None
        for end in filter(None, (self._replies, self._requests)):
            end.close()


def _died(error: Exception) -> WorkerGone:
    return WorkerGone(f"died (Ray reports: {' '.join(str(error).split())})")
