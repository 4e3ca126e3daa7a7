"""What Ray knows about this process, if it runs under Ray. This never imports Ray."""

import os
import sys
from types import ModuleType


def connected_ray() -> ModuleType | None:
    """Ray, if this process is connected to a cluster."""
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


def ray_is_in_use() -> bool:
    return bool(connected_ray() or os.environ.get("RAY_ADDRESS"))


def current_node() -> tuple[str, str] | None:
    """This node's id and address."""
    ray = connected_ray()
    if ray is None or ray.util.client.ray.is_connected():
        return None
    return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()


def accelerator_ids() -> dict[str, list[str]]:
    ray = connected_ray()
    assigned = ray.get_runtime_context().get_accelerator_ids() if ray else {}
    return {resource: ids for resource, ids in assigned.items() if ids}
