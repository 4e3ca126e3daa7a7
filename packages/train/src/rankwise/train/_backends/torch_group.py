"""The torch backend: a default process group on every worker."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from rankwise.comm import WorkerGroup
from rankwise.comm.runtime.collectives import sharing
from rankwise.comm.runtime.platform import (
    Place,
    gpu_id_in_use,
    interface_with,
    join_host_port,
    own_devices,
)
from rankwise.comm.runtime.rendezvous import as_timedelta, forget_stores, host_store
from rankwise.comm.runtime.workers import local_ranks
from rankwise.train._backends.backend import Backend, BackendConfig, call_ranks, shut_down
from rankwise.train._backends.torch_libraries import informed_of_group
from rankwise.train._config import env_seconds
from rankwise.train._errors import logger
from rankwise.train._worker import session


@dataclass
class TorchConfig(BackendConfig):
    backend: str | None = None  # nccl on GPUs, gloo on shared ones, else rankwise
    init_method: str = "env"
    timeout_s: float = 1800
    shutdown_timeout_s: float = 30

    def __post_init__(self) -> None:
        if self.init_method not in ("env", "tcp"):
            raise ValueError(f"init_method must be env or tcp, not {self.init_method!r}")
        if not self.timeout_s > 0:
            raise ValueError(f"timeout_s must be above 0, not {self.timeout_s!r}")

    @property
    def backend_cls(self) -> type[Backend]:
        return TorchBackend

    @property
    def train_func_context(self) -> Callable[[], AbstractContextManager[Any]]:
        return _on_own_device

    def _warm_up(self) -> None:
        importlib.import_module("torch._dynamo")  # optimisers and DDP need it, and it is slow


class TorchBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        workers = worker_group.workers
        places = [worker.place for worker in workers]
        # The driver hosts the store, not rank 0, so its port is known and it outlives any worker.
        self._store = host_store(Place.here().listen_address(places), backend_config.timeout_s)
        shared = {
            "MASTER_ADDR": self._store.host,
            "MASTER_PORT": self._store.port,
            "WORLD_SIZE": len(workers),
            "TORCHELASTIC_USE_AGENT_STORE": True,  # how torchrun says that the store is up
        }
        name = _choose(backend_config.backend, worker_group)
        arguments = []
        for worker, ranks in zip(workers, local_ranks([w.metadata for w in workers]), strict=True):
            variables = shared | {
                "RANK": ranks.world_rank,
                "LOCAL_RANK": ranks.local_rank,
                "LOCAL_WORLD_SIZE": ranks.local_world_size,
                "NODE_RANK": ranks.node_rank,
            }
            arguments.append((name, backend_config, variables, worker.place.listen_address(places)))
        call_ranks(worker_group, _join, arguments)

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        timeout = env_seconds(
            "TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S", backend_config.shutdown_timeout_s
        )
        shut_down(worker_group, _leave, "torch's process group", timeout)


def _choose(asked: str | None, worker_group: WorkerGroup) -> str:
    has_gpus = all(worker_group.execute(own_devices))
    if asked == "nccl" and not has_gpus:
        raise RuntimeError(
            "the nccl backend needs a GPU and a CUDA build of torch on every worker; "
            "set use_gpu=True, or leave TorchConfig's backend out"
        )
    if asked not in (None, "nccl") or not has_gpus:
        return asked or "rankwise"
    shared = sharing(worker_group.execute(gpu_id_in_use))
    if shared and asked:
        raise ValueError(
            f"{shared}, which NCCL refuses; give each worker a whole GPU, or leave "
            "TorchConfig's backend out"
        )
    if shared:
        logger.warning("%s, so they use gloo, and their tensors go through host memory", shared)
    return "gloo" if shared else "nccl"


_undo = contextlib.ExitStack()


def _join(name: str, config: TorchConfig, variables: dict[str, Any], ip: str) -> None:
    os.environ.update({variable: str(value) for variable, value in variables.items()})
    _undo.enter_context(informed_of_group())
    # Left to itself Gloo listens where the hostname resolves to, which is often loopback.
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := interface_with(ip)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        _undo.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
    if name == "nccl":  # for this thread; `_on_own_device` does it for the training thread
        torch.cuda.set_device(own_devices()[0])
    address = "tcp://" + join_host_port(variables["MASTER_ADDR"], variables["MASTER_PORT"])
    timeout = as_timedelta(config.timeout_s)
    # Later groups, such as a device mesh's, use these defaults, not this group's timeout.
    for default in ("default_pg_timeout", "default_pg_nccl_timeout"):
        _undo.enter_context(mock.patch.object(dist.distributed_c10d, default, timeout))
    dist.init_process_group(
        name,
        "env://" if config.init_method == "env" else address,
        timeout,
        variables["WORLD_SIZE"],
        variables["RANK"],
    )


def _leave() -> None:
    with _undo:
        if dist.is_initialized():
            dist.destroy_process_group()
    forget_stores()


def get_devices() -> list[torch.device]:
    """This worker's own GPUs, as torch numbers them under the current mask, or else the CPU."""
    session.current()  # raises outside a training function
    return own_devices() or [torch.device("cpu")]


def get_device() -> torch.device:
    return get_devices()[0]


@contextlib.contextmanager
def _on_own_device() -> Iterator[None]:
    if (device := get_device()).type == "cuda":
        torch.cuda.set_device(device)
    yield
