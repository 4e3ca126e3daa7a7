"""Training's errors, and its log."""

import logging
from collections.abc import Mapping

from rankwise.comm import RankwiseError

logger = logging.getLogger("rankwise.train")


class TrainingFailedError(RankwiseError):
    """Training ended in an error. What the training function raised is the `__cause__`."""

    def __init__(self, message: str, worker_failures: Mapping[int, Exception] | None = None):
        super().__init__(message)
        self.worker_failures = dict(worker_failures or {})


class TrainingWorkerError(TrainingFailedError):
    """A worker died, or is stuck."""


class TrainBackendError(RankwiseError):
    """A BackendExecutor's methods were called out of order."""


class InactiveWorkerGroupError(RankwiseError):
    """A BackendExecutor was used before `start` or after `shutdown`."""


class StorageError(RankwiseError):
    """A run folder or a checkpoint can't be used."""
