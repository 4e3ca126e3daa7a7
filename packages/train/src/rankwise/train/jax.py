"""Training with JAX."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from rankwise.train import DataParallelTrainer as _DataParallelTrainer
from rankwise.train import ScalingConfig as _ScalingConfig
from rankwise.train._backends.jax_cluster import JaxConfig

__all__ = ["JaxConfig", "JaxTrainer"]


class JaxTrainer(_DataParallelTrainer):
    """A DataParallelTrainer whose workers have joined `jax.distributed`."""

    def __init__(
        self,
        train_loop_per_worker: _Callable[..., _Any],
        *,
        jax_config: JaxConfig | None = None,
        scaling_config: _ScalingConfig | None = None,
        **options: _Any,
    ) -> None:
        scaling = scaling_config or _ScalingConfig()
        has_tpu = bool(scaling.additional_resources_per_worker.get("TPU"))
        config = jax_config or JaxConfig(use_tpu=has_tpu, use_gpu=scaling.num_gpus_per_worker > 0)
        super().__init__(
            train_loop_per_worker, backend_config=config, scaling_config=scaling, **options
        )
