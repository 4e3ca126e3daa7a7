"""Training with PyTorch."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from rankwise.train import DataParallelTrainer as _DataParallelTrainer
from rankwise.train._backends.torch_group import TorchConfig, get_device, get_devices
from rankwise.train._backends.torch_prepare import prepare_data_loader, prepare_model
from rankwise.train._gradients.accumulate import accumulate_gradients
from rankwise.train._gradients.seeding import enable_reproducibility

__all__ = [
    "TorchConfig",
    "TorchTrainer",
    "accumulate_gradients",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
]


class TorchTrainer(_DataParallelTrainer):
    """A DataParallelTrainer whose workers have torch's default process group."""

    def __init__(
        self,
        train_loop_per_worker: _Callable[..., _Any],
        *,
        torch_config: TorchConfig | None = None,
        **options: _Any,
    ) -> None:
        options.setdefault("backend_config", torch_config or TorchConfig())
        if torch_config is not None and options["backend_config"] is not torch_config:
            raise TypeError("give torch_config or backend_config, not both")
        super().__init__(train_loop_per_worker, **options)
