"""Training inside a trial of Ray Tune, under the names of `ray.tune.integration.ray_train`."""

from rankwise.train._integrations.tune import CHECKPOINT_PATH_KEY, TuneReportCallback

__all__ = ["CHECKPOINT_PATH_KEY", "TuneReportCallback"]
