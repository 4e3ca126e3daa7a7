"""Hands a run's results to Ray Tune. The one place that imports Tune."""

from typing import Any

from rankwise.train._config import UserCallback
from rankwise.train._storage.checkpoint import Checkpoint

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):
    """Reports each round's metrics to the trial, with the path of its checkpoint if it has one."""

    def __init__(self) -> None:
        try:
            from ray import tune
        except ImportError as error:
            raise ModuleNotFoundError(
                f"this needs Ray Tune ({error}); run `pip install 'ray[tune]'` (the tune extra of "
                "rankwise-train)"
            ) from error
        if tune.get_context().get_trial_id() is None:
            raise RuntimeError("make a TuneReportCallback inside the function that Tune runs")
        self._report = tune.report

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        path = {CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else {}
        if metrics[0]:  # it is empty once rank 0 has returned, and Tune would miss its metric
            # If a scheduler stops the trial this raises SystemExit, and `fit` ends the workers.
            self._report(metrics[0] | path)
