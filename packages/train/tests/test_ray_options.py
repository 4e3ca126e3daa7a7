"""Ray Train's options and trainers, on local workers. test_clusters.py has those that need Ray."""

import logging
import os
import pickle

import pytest

from rankwise import train
from rankwise.train.jax import JaxTrainer
from rankwise.train.tensorflow import TensorflowTrainer, prepare_dataset_shard
from testkit.training import first_time, rank

pytestmark = pytest.mark.usefixtures("shared_supervisor")


def shards():
    return [list(train.get_dataset_shard(name)) for name in ("train", "valid")]


def test_only_the_named_datasets_are_split(fit, caplog):
    datasets = {"train": [0, 1, 2], "valid": [7, 8]}
    given = {"datasets": datasets, "dataset_config": train.DataConfig(["train", "test"])}
    assert fit(shards, given=given).return_values == [[[0, 2], [7, 8]], [[1], [7, 8]]]
    assert "datasets_to_split has 'test'" in caplog.text
    with pytest.raises(TypeError, match="a list of names, not 'train'"):
        train.DataConfig("train")


def test_a_subclass_of_data_config_makes_the_shards(fit):
    class Halves(train.DataConfig):
        def configure(self, datasets, world_size, worker_handles, worker_node_ids, **kwargs):
            return [{name: data[r * 2 :][:2] for name, data in datasets.items()} for r in (0, 1)]

    given = {"datasets": {"train": [0, 1, 2], "valid": [7]}, "dataset_config": Halves()}
    assert fit(shards, given=given).return_values == [[[0, 1], [7]], [[2], []]]
    with pytest.raises(ValueError, match=r"Halves\.configure must give one dict for each of the 1"):
        fit(shards, 1, given=given)


def test_a_worker_group_error_has_each_ranks_error_and_rays_constructor(fit):
    with pytest.raises(train.WorkerGroupError) as raised:
        fit(lambda: 1 / (rank() - 1))
    made = train.WorkerGroupError(
        error_message="rank 1", worker_failures=raised.value.worker_failures
    )
    for error in (raised.value, made):
        copy = pickle.loads(pickle.dumps(error))
        assert "rank 1" in str(copy)
        assert {r: type(each) for r, each in copy.worker_failures.items()} == {1: ZeroDivisionError}
    assert isinstance(train.TrainingWorkerError(message="died"), train.WorkerGroupError)


def test_the_log_level_holds_for_the_run(fit):
    class Listener(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            levels.extend([metrics[0]["level"], level()])

    def level():
        return logging.getLogger("rankwise.train").level

    levels, options = (
        [],
        {"logging_config": train.LoggingConfig("error"), "callbacks": [Listener()]},
    )
    fit(lambda: train.report({"level": level()}), 1, **options)
    assert [*levels, level()] == [logging.ERROR, logging.ERROR, logging.NOTSET]
    with pytest.raises(ValueError, match="'loud'"):
        train.LoggingConfig("loud")


@pytest.mark.usefixtures("own_supervisor")
def test_workers_and_their_replacements_get_the_variables(fit, tmp_path):
    def work():
        if first_time(tmp_path / "died"):
            os._exit(1)
        return os.environ["HF_TOKEN"]

    environment = {"env_vars": {"HF_TOKEN": "hunter2"}}
    result = fit(work, 1, worker_runtime_env=environment, failure_config=train.FailureConfig(1))
    assert result.return_value == "hunter2" != os.environ.get("HF_TOKEN")
    assert "hunter2" not in repr(train.RunConfig(worker_runtime_env=environment))
    with pytest.raises(TypeError, match="strings"):
        train.RunConfig(worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": 1}})
    local = train.ScalingConfig(launcher="mp")
    with pytest.raises((ValueError, train.TrainingFailedError), match=r"'pip'.*Ray"):
        fit(work, local, worker_runtime_env={"pip": ["anything"]})


def test_a_scaling_config_says_what_it_asks_for():
    config = train.ScalingConfig((1, 3), use_gpu=True, accelerator_type="T4", num_spare_workers=1)
    assert config.elasticity_enabled
    assert (config.num_cpus_per_worker, config.num_gpus_per_worker) == (1, 1)
    assert config.additional_resources_per_worker == {"accelerator_type:T4": 0.001}
    assert config.total_resources == {"CPU": 4, "GPU": 4, "accelerator_type:T4": 0.004}
    assert JaxTrainer(rank, scaling_config=config).backend_config.use_gpu


def test_local_workers_refuse_an_accelerator_type(fit):
    with pytest.raises((ValueError, train.TrainingFailedError), match="accelerator_type:T4"):
        fit(rank, train.ScalingConfig(launcher="mp", accelerator_type="T4"))


@pytest.mark.heavy
def test_the_jax_trainers_workers_form_a_cluster(fit):
    def work():
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(train.collective.broadcast_from_rank_zero(rank() + 5) + rank())

    assert [each.tolist() for each in fit(work, trainer=JaxTrainer).return_values] == [[5, 6]] * 2


@pytest.mark.heavy
def test_the_tensorflow_trainers_strategy_leaves_a_prepared_shard_whole(fit):
    def work():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        shard = tf.data.Dataset.from_tensor_slices(list(train.get_dataset_shard())).batch(2)

        def read(dataset):
            batches = strategy.experimental_distribute_dataset(dataset)
            return [
                int(n) for each in batches for n in strategy.experimental_local_results(each)[0]
            ]

        return read(prepare_dataset_shard(shard)), read(shard)

    result = fit(work, trainer=TensorflowTrainer, given={"datasets": {"train": [*range(8)]}})
    assert [prepared for prepared, _ in result.return_values] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert [len(plain) for _, plain in result.return_values] == [2, 2]
