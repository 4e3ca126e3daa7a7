"""The JAX backend: `jax.distributed`, with its coordinator on rank 0."""

import os
import sys
from dataclasses import dataclass

from rankwise.comm import RankwiseError, WorkerGroup
from rankwise.train._backends import backend
from rankwise.train._config import env_seconds


@dataclass
class JaxConfig(backend.BackendConfig):
    use_tpu: bool = False
    use_gpu: bool = False
    shutdown_timeout_s: float = 30

    def __post_init__(self) -> None:
        if self.use_tpu and self.use_gpu:
            raise ValueError("set use_tpu or use_gpu, not both")

    @property
    def backend_cls(self) -> type[backend.Backend]:
        return JaxBackend


class JaxBackend(backend.Backend):
    supports_warm_restart = False

    def on_start(self, worker_group: WorkerGroup, backend_config: JaxConfig) -> None:
        (coordinator,) = backend.reserve_addresses(worker_group, 1)
        platform = "tpu" if backend_config.use_tpu else "cuda" if backend_config.use_gpu else "cpu"
        n = len(worker_group)
        backend.call_ranks(worker_group, _join, [(platform, coordinator, n, i) for i in range(n)])

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: JaxConfig) -> None:
        timeout = env_seconds(
            "JAX_DISTRIBUTED_SHUTDOWN_TIMEOUT_S", backend_config.shutdown_timeout_s
        )
        backend.shut_down(worker_group, _leave, "jax.distributed", timeout)


def _join(platform: str, coordinator: str, count: int, index: int) -> None:
    os.environ.setdefault("JAX_PLATFORMS", platform)
    try:
        import jax
    except ModuleNotFoundError as error:
        raise RankwiseError(
            f"this needs JAX on every worker ({error}); run `pip install jax`"
        ) from error
    # With everything given and detection off, JAX asks no cloud service where it is.
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def _leave() -> None:
    if "jax" in sys.modules:
        sys.modules["jax"].distributed.shutdown()
