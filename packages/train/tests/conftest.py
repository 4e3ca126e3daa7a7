import pytest

from rankwise import train


@pytest.fixture
def fit(tmp_path):
    """Runs a function as the run "run" in the test's folder. Further keywords are RunConfig's."""

    def fit(function, workers=2, *, trainer=train.DataParallelTrainer, given=None, **run):
        if not isinstance(workers, train.ScalingConfig):
            workers = train.ScalingConfig(num_workers=workers)
        config = train.RunConfig(**{"name": "run", "storage_path": tmp_path, **run})
        return trainer(function, scaling_config=workers, run_config=config, **given or {}).fit()

    return fit
