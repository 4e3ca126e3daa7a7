"""The one place that imports Ray, and only when it is needed."""

import asyncio
import contextlib
import importlib.util
import itertools
import logging
import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import psutil

from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.platform import connected_ray, kill_when_this_process_ends

_REACH_SECONDS = 5.0

_private_nodes: set[str] = set()  # of the clusters that `connect` started


def load() -> Any:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise RankwiseError(
            f"this needs Ray ({error}); install it with `pip install ray`"
        ) from error
    return ray


def actors_event_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop of this process's actor, or None if the actor is not async."""
    ray = load()
    core = ray._private.worker.global_worker.core_worker
    if not core.current_actor_is_asyncio():
        return None
    loop, _ = core.get_event_loop(ray._raylet.PythonFunctionDescriptor("", "__init__"), "")
    return cast(asyncio.AbstractEventLoop, loop)


def would_start_cluster() -> bool:
    """As Ray decides it: "local" asks for a new cluster even if one is running."""
    if connected_ray():
        return False
    address = os.environ.get("RAY_ADDRESS")
    if not address and importlib.util.find_spec("ray"):
        from ray._private.utils import read_ray_address

        address = read_ray_address()
    return (address or "local") == "local"


def private_node() -> dict[str, Any] | None:
    """The current cluster's only node, if `connect` started that cluster."""
    return next((node for node in load().nodes() if node["NodeID"] in _private_nodes), None)


def connect() -> Any:
    """Ray, connected to the cluster that is running, or else to a new one on this machine."""
    ray = load()
    if not ray.is_initialized():
        has_cluster = not would_start_cluster()
        try:
            with contextlib.nullcontext() if has_cluster else private_cluster():
                ray.init(include_dashboard=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise RankwiseError(
                f"cannot reach the Ray cluster ({error}); check RAY_ADDRESS, or run `ray stop` "
                "if one was started here and is gone"
            ) from error
        if not has_cluster:
            _private_nodes.add(ray.get_runtime_context().get_node_id())
            # If this process is killed, Ray's agents would retry their dead head for a minute.
            (raylet,) = ray._private.worker._global_node.all_processes["raylet"]
            for agent in psutil.Process(raylet.process.pid).children():
                kill_when_this_process_ends(agent.pid)
    return ray


def reachable_nodes() -> list[dict[str, Any]]:
    """The nodes that accept a connection. Ray lists a cut-off node as alive for a minute."""
    alive = [node for node in connect().nodes() if node["Alive"]]
    with ThreadPoolExecutor(len(alive)) as probes:
        return list(itertools.compress(alive, probes.map(_answers, alive)))


def _answers(node: dict[str, Any]) -> bool:
    host, port = node["NodeManagerAddress"], node["NodeManagerPort"]
    try:
        socket.create_connection((host, port), _REACH_SECONDS).close()
    except OSError as error:
        logging.getLogger("rankwise.comm").warning(
            "the Ray node at %s can't be reached (%s), and gets no workers", host, error
        )
        return False
    return True


@contextlib.contextmanager
def private_cluster() -> Iterator[None]:
    """Ray nodes started inside this block listen on loopback and contact nothing else.

    Ray has no public switch for either. It takes its address from the default route unless it
    believes that it can't form a cluster, and its API server asks cloud metadata services which
    provider this is, even with the dashboard and usage statistics off. A Ray that has renamed what
    is patched here is refused, since the patch would do nothing.
    """
    from unittest import mock

    ray = load()
    with contextlib.ExitStack() as patches:
        try:
            constants = "ray._private.ray_constants"
            patches.enter_context(mock.patch(f"{constants}.ENABLE_RAY_CLUSTER", False))
            patches.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
            # The variable behind that constant, for the processes that Ray starts.
            variable = sys.modules[constants].ENABLE_RAY_CLUSTERS_ENV_VAR
        except (AttributeError, ImportError) as error:
            raise RankwiseError(
                f"cannot keep a new cluster of Ray {ray.__version__} to this machine ({error}); "
                "install Ray 2.61, or start a cluster yourself with `ray start --head`"
            ) from error
        environment = {variable: "0", "RAY_USAGE_STATS_ENABLED": "0"}
        patches.enter_context(mock.patch.dict(os.environ, environment))
        yield


def is_worker() -> bool:
    """Whether this process runs one of Ray's actors or tasks, and so is no driver."""
    ray = connected_ray()
    return ray is not None and ray._private.worker.global_worker.mode == ray.WORKER_MODE


def node_and_pid() -> tuple[str, int]:
    """Of this process, for a probe to find it."""
    return load().get_runtime_context().get_node_id(), os.getpid()
