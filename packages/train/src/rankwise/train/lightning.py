"""Training with PyTorch Lightning, under Ray Train's names."""

from rankwise.train._integrations.lightning import LightningReportCallback as RayTrainReportCallback
from rankwise.train._integrations.lightning import (
    RayDDPStrategy,
    RayDeepSpeedStrategy,
    RayFSDPStrategy,
    RayLightningEnvironment,
    prepare_trainer,
)

__all__ = [
    "RayDDPStrategy",
    "RayDeepSpeedStrategy",
    "RayFSDPStrategy",
    "RayLightningEnvironment",
    "RayTrainReportCallback",
    "prepare_trainer",
]
