"""Training with Hugging Face's Trainer, under Ray Train's names."""

from rankwise.train._integrations.transformers import (
    TransformersReportCallback as RayTrainReportCallback,
)
from rankwise.train._integrations.transformers import prepare_trainer

__all__ = ["RayTrainReportCallback", "prepare_trainer"]
