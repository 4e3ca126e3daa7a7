import os

import psutil
import pytest

from rankwise import train
from rankwise.comm.runtime.workers import WorkerRequest, elastic
from rankwise.comm.runtime.workers.local.launcher import LocalLauncher
from testkit import processes

KEPT_SLOTS = 3


class KeptLauncher(LocalLauncher):
    """Keeps its supervisor after a group ends. Each group still gets newly forked workers."""

    def __init__(self, timeout):
        others = psutil.Process().children()
        super().__init__(WorkerRequest(KEPT_SLOTS, {}, timeout=timeout))
        (self.process,) = (each for each in psutil.Process().children() if each not in others)

    def close(self):
        processes.await_end(self.process.children())


@pytest.fixture(scope="module")
def kept_launchers():
    yield (launchers := {})
    for launcher in launchers.values():
        LocalLauncher.close(launcher)


@pytest.fixture
def shared_supervisor(request, kept_launchers, monkeypatch):
    """Lets a file's tests fork their workers from one supervisor, which imports torch only once."""

    def launcher_for(workers):
        if workers.gpus or workers.count > KEPT_SLOTS:  # a launcher holds its GPUs until it closes
            return LocalLauncher(workers)
        # Workers inherit the environment in which their supervisor started.
        key = repr((workers.timeout, {**os.environ, "PYTEST_CURRENT_TEST": ""}))
        if key not in kept_launchers:
            kept_launchers[key] = KeptLauncher(workers.timeout)
        return kept_launchers[key]

    if "own_supervisor" not in request.fixturenames:
        monkeypatch.setattr(elastic, "LocalLauncher", launcher_for)


@pytest.fixture
def own_supervisor():
    """Turns `shared_supervisor` off, for a test of how the supervisor or its workers end."""


@pytest.fixture
def two(launcher):
    """Two workers, for a file that has a `launcher` fixture."""
    return train.ScalingConfig(2, launcher=launcher)


@pytest.fixture
def fit(tmp_path):
    """Runs a function as the run "run" in the test's folder. Further keywords are RunConfig's."""

    def fit(function, workers=2, *, trainer=train.DataParallelTrainer, given=None, **run):
        if not isinstance(workers, train.ScalingConfig):
            workers = train.ScalingConfig(num_workers=workers)
        config = train.RunConfig(**{"name": "run", "storage_path": tmp_path, **run})
        return trainer(function, scaling_config=workers, run_config=config, **given or {}).fit()

    return fit
