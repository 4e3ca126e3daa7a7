"""Training's errors, and its logger."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from rankwise.comm import RankwiseError, WorkerDiedError


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def log(self, *args: Any, **options: Any) -> None:
        with contextlib.suppress(ValueError):  # `logging` raises it if sys.stderr is closed
            super().log(*args, **options)


logger = _Logger(logging.getLogger("rankwise.train"))


class TrainingFailedError(RankwiseError):
    """Training ended in an error. What the training function raised is the `__cause__`."""

    def __init__(self, message: str, worker_failures: Mapping[int, Exception] | None = None):
        super().__init__(message)
        self.worker_failures = dict(worker_failures or {})


class WorkerGroupError(TrainingFailedError):
    """The workers failed. `worker_failures` has their errors, by rank."""

    def __init__(self, error_message: str, worker_failures: Mapping[int, Exception] | None = None):
        super().__init__(error_message, worker_failures)


class TrainingWorkerError(WorkerGroupError):
    """A worker died, or is stuck."""

    def __init__(self, message: str, worker_failures: Mapping[int, Exception] | None = None):
        super().__init__(message, worker_failures)


class TrainBackendError(RankwiseError):
    """A BackendExecutor's methods were called out of order."""


class InactiveWorkerGroupError(RankwiseError):
    """A BackendExecutor was used before `start` or after `shutdown`."""


class StorageError(RankwiseError):
    """A run folder or a checkpoint can't be used."""


class StorageAccessError(StorageError, OSError):
    """A read or a write failed. It is an OSError too, for programs that catch those."""


@contextlib.contextmanager
def deaths_as_worker_errors() -> Iterator[None]:
    try:
        yield
    except WorkerDiedError as death:
        raise TrainingWorkerError(str(death), {death.rank: death}) from death


@contextlib.contextmanager
def storage_errors(action: str, remedy: str) -> Iterator[None]:
    """Turns any error into StorageAccessError: file systems differ, and few name the path."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        explained = StorageAccessError(f"cannot {action} ({error!r}); {remedy}")
        explained.errno = getattr(error, "errno", None)
        raise explained from error


@contextlib.contextmanager
def only_warning(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("cannot %s (%r); going on", action, error)
