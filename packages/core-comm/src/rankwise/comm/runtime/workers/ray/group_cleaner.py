"""Removes a placement group whose creator was killed.

Ray frees a group only when its job ends, unless a detached actor made it. So one that a task or an
ordinary actor made would hold its resources after that process's death.
"""

import threading
import time
from typing import Any

from rankwise.comm.runtime.workers.ray import ray_runtime

_POLL_SECONDS = 1.0
# The one node that is sure to outlive the creator's.
_ON_HEAD = {"node:__internal_head__": 0.001}


def _cleaner_class(ray: Any) -> type:
    """The class is pickled by value, so its process imports neither Rankwise nor torch."""

    class RankwiseGroupCleaner:
        def __init__(self, group: Any, owned: list[Any]) -> None:
            own_handle = ray.get_runtime_context().current_actor
            threading.Thread(target=self._watch, args=(group, *owned, own_handle)).start()

        def _watch(self, group: Any, owned: Any, own_handle: Any) -> None:
            try:
                while True:
                    ray.get(owned)
                    time.sleep(_POLL_SECONDS)
            except ray.exceptions.OwnerDiedError:
                ray.util.remove_placement_group(group)
            finally:
                ray.kill(own_handle)

    return RankwiseGroupCleaner


def start_cleaner(ray: Any, group: Any) -> Any:
    """Returns an actor to kill once the group is removed, or None in a driver, which needs none."""
    if not ray_runtime.is_worker():
        return None
    # Ray loses an object with the process that put it. In a list, it arrives as a reference.
    owned = [ray.put(None)]
    options = {"lifetime": "detached", "resources": _ON_HEAD, "scheduling_strategy": "DEFAULT"}
    return ray.remote(num_cpus=0, **options)(_cleaner_class(ray)).remote(group, owned)
