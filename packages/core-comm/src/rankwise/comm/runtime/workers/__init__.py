"""Starting, ranking, calling and replacing worker processes, on this machine or on Ray."""

from rankwise.comm.devices._layout import Ranks, local_ranks

from .call_loop import run_on_main_thread
from .elastic import ElasticWorkerGroup, unresponsive
from .group import WorkerGroup, current_members
from .handles import ObjectHandle, WorkerHandle
from .local.launcher import fork_supervisor
from .ray import ray_runtime
from .ray.actor_watch import ActorLocation, ActorWatch, own_actor_location, watch_actor
from .ray.user_actors import call_ray_actor, is_ray_actor
from .request import Labels, WorkerRequest
