"""Training with TensorFlow."""

import importlib as _importlib
from collections.abc import Callable as _Callable
from typing import Any as _Any

from rankwise.train import DataParallelTrainer as _DataParallelTrainer
from rankwise.train._backends.tensorflow_cluster import TensorflowConfig

__all__ = ["TensorflowConfig", "TensorflowTrainer", "prepare_dataset_shard"]


class TensorflowTrainer(_DataParallelTrainer):
    """A DataParallelTrainer whose workers have TF_CONFIG."""

    def __init__(
        self,
        train_loop_per_worker: _Callable[..., _Any],
        *,
        tensorflow_config: TensorflowConfig | None = None,
        **options: _Any,
    ) -> None:
        config = tensorflow_config or TensorflowConfig()
        super().__init__(train_loop_per_worker, backend_config=config, **options)


def prepare_dataset_shard(tf_dataset_shard: _Any) -> _Any:
    """Keeps a strategy from splitting a dataset that is a shard already, and prefetches."""
    data = _importlib.import_module("tensorflow").data  # whoever has such a dataset has it
    whole = data.Options()
    whole.experimental_distribute.auto_shard_policy = data.experimental.AutoShardPolicy.OFF
    return tf_dataset_shard.with_options(whole).prefetch(data.AUTOTUNE)
