"""Choosing between CPUs and GPUs, and starting the workers there."""

import os
from dataclasses import replace
from functools import partial

from rankwise.comm import SetupError, WorkerGroup
from rankwise.comm.runtime.platform import connected_ray, local_gpu_ids, ray_is_in_use, usable_cores
from rankwise.comm.runtime.workers import ray_runtime
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.placement import (
    gpu_share,
    gpus_of_replica,
    nodes_by_rank,
    nodes_by_replica,
)
from rankwise.serve._engine.sizing import EnginePlan, make_plan
from rankwise.serve._log import log
from rankwise.serve._worker.gpu_checks import torch_has_cuda


def resolve_device(plan: EnginePlan) -> EnginePlan:
    """Replaces `auto`, so far planned as the CPU, with CUDA if there are usable GPUs."""
    if plan.options.device != "auto" or not _count_gpus(plan.options):
        return plan
    if torch_has_cuda():
        draft_model = plan.draft.settings.model if plan.draft else None
        return make_plan(replace(plan.options, device="cuda"), plan.settings.model, draft_model)
    log("Serving on the CPU: there is a GPU, but torch is built without CUDA")
    return plan


def start_early(options: EngineOptions) -> WorkerGroup | None:
    """Starts workers that no model could change, so that they import torch while it is read."""
    count = options.tensor_parallel_size * options.pipeline_parallel_size
    # A larger count may be a slip that the model will refuse, and would only slow the reading.
    if uses_ray(options) or count > usable_cores():
        return None
    if options.device == "cuda" or (options.device == "auto" and local_gpu_ids()):
        return None
    return WorkerGroup(count, launcher="mp", timeout=options.worker_timeout)


def start_workers(plan: EnginePlan, replica: int | None = None) -> WorkerGroup:
    """`replica` is needed only for the first workers of one, whose plan has no place yet."""
    count, launcher = len(plan.shards), "ray" if uses_ray(plan.options) else "mp"
    start = partial(WorkerGroup, count, launcher=launcher, timeout=plan.options.worker_timeout)
    if plan.settings.device == "cuda":
        if not (gpus := _count_gpus(plan.options)):
            place = "the Ray cluster has none" if launcher == "ray" else "none is visible here"
            raise SetupError(
                f"--device cuda needs a GPU, and {place}; check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES, or use --device cpu"
            )
        # Ray knows which GPUs are free, and packs the workers onto as few nodes as it can.
        # Without it, a replica's process sees only its own GPUs.
        sharers = count * plan.options.data_parallel_size if launcher == "ray" else count
        return start(resources_per_worker={"GPU": gpu_share(sharers, gpus)})
    if launcher == "mp":
        return start()
    cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray_runtime.reachable_nodes()}
    if not any(cpus.values()):
        raise SetupError("no node of the Ray cluster has a CPU for workers; add one that has")
    sizes = len(plan.stages[0]), len(plan.stages)
    if plan.replica is not None:
        nodes = nodes_by_replica(cpus, *sizes, plan.replica.nodes)[plan.replica.index]
    elif replica is not None:
        nodes = nodes_by_replica(cpus, *sizes, [[]] * plan.options.data_parallel_size)[replica]
    else:
        nodes = nodes_by_rank(cpus, *sizes)
    return start(label_selector=[{"ray.io/node-id": node} for node in nodes])


def engine_resources(options: EngineOptions) -> dict[str, float]:
    """What a replica's process reserves for its workers, so that the others get other GPUs."""
    replicas = options.data_parallel_size
    if replicas == 1 or options.device == "cpu" or uses_ray(options) or not local_gpu_ids():
        return {}
    ranks = options.tensor_parallel_size * options.pipeline_parallel_size
    return {"GPU": gpus_of_replica(replicas, ranks, len(local_gpu_ids()))}


def is_ray_driver(options: EngineOptions) -> bool:
    """Whether the workers belong to a job of this process, which no other process could join."""
    has_address = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    return uses_ray(options) and (connected_ray() is not None or not has_address)


def uses_ray(options: EngineOptions) -> bool:
    launcher = options.distributed_executor_backend
    return launcher == "ray" or (launcher is None and ray_is_in_use())


def _count_gpus(options: EngineOptions) -> int:
    if uses_ray(options):
        return int(ray_runtime.connect().cluster_resources().get("GPU", 0))
    return len(local_gpu_ids())
