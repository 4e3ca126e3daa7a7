"""Starting, ranking, calling and replacing worker processes, on this machine or on Ray."""

from rankwise.comm.devices._layout import Ranks, local_ranks
from rankwise.comm.runtime.workers.elastic import ElasticWorkerGroup, unresponsive
from rankwise.comm.runtime.workers.group import WorkerGroup, current_members
from rankwise.comm.runtime.workers.handles import ObjectHandle, WorkerHandle
from rankwise.comm.runtime.workers.ray import ray_runtime
from rankwise.comm.runtime.workers.ray.user_actors import call_ray_actor, is_ray_actor
from rankwise.comm.runtime.workers.request import Labels, WorkerRequest
