"""Placement, device masks and elasticity, on real Ray nodes with declared accelerators."""

import contextlib
import os
import sys
import time
from collections import Counter

import pytest
import torch.distributed as dist

from rankwise import train
from rankwise.comm.runtime.threads.serial import SerialExecutor
from rankwise.train.torch import TorchTrainer
from testkit.clusters import add_node, ray_cluster
from testkit.processes import eventually
from testkit.training import load, rank, save

heavy = pytest.mark.heavy


def cluster_of(*nodes):
    return ray_cluster(*nodes, by_value=sys.modules[__name__])


@pytest.fixture(scope="class")
def ray():
    """Four nodes of 4 CPUs: two small ones with 2 GPUs and 2 Neuron cores, two with 4 A100s."""
    import ray

    small = {"num_gpus": 2, "resources": {"neuron_cores": 2}, "labels": {"size": "small"}}
    large = {"num_gpus": 4, "resources": {"accelerator_type:A100": 1}, "labels": {"size": "large"}}
    with cluster_of(*({"num_cpus": 4, **node} for node in (small, small, large, large))):
        yield ray


class SharingBackend(train.Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group, backend_config):
        backend_config.environments = worker_group.execute(lambda: dict(os.environ))


class SharingConfig(train.BackendConfig):
    backend_cls = SharingBackend


@contextlib.contextmanager
def started(*args, **options):
    import ray

    # Placement depends on what is free, and Ray frees the last test's workers in the background.
    eventually(lambda: ray.available_resources().items() >= _accelerators_and_cpus(ray).items())
    executor = train.BackendExecutor(config := SharingConfig(), *args, **options)
    executor.start()
    try:
        yield executor, config.environments
    finally:
        executor.shutdown()


def _accelerators_and_cpus(ray):
    return {name: n for name, n in ray.cluster_resources().items() if name in ("CPU", "GPU")}


def masks_at_backend_start(variable, *args, **options):
    with started(*args, **options) as (_, environments):
        return sorted(each[variable] for each in environments)


def nodes_of(executor):
    return [worker.metadata.node_id for worker in executor.worker_group.workers]


TWO, FOUR = "0,1", "0,1,2,3"


class TestOnFourNodes:
    @pytest.mark.parametrize(
        ("size", "gpus", "masks"),
        [
            ("small", 1, ["0", TWO, TWO]),
            ("small", 0.5, ["0", "0"]),
            *(pytest.param("small", 1, m, marks=heavy) for m in (["0"], [TWO] * 2, [TWO] * 4)),
            *(
                pytest.param("small", 0.5, ["0"] * alone + [TWO] * rest, marks=heavy)
                for alone, rest in [(1, 0), (0, 3), (0, 4), (1, 4), (2, 4), (0, 7), (0, 8)]
            ),
            *(
                pytest.param("large", 2, masks, marks=heavy)
                for masks in ([TWO], [FOUR] * 2, [TWO, FOUR, FOUR], [FOUR] * 4)
            ),
        ],
    )
    def test_shared_gpu_masks(self, ray, size, gpus, masks):
        options = {"resources_per_worker": {"GPU": gpus}, "label_selector": {"size": size}}
        assert masks_at_backend_start("CUDA_VISIBLE_DEVICES", len(masks), **options) == masks

    @pytest.mark.parametrize(
        ("sharing", "masks"),
        [
            ("0", ["0", "1"]),
            ("", [TWO] * 2),
            *(pytest.param("", m, marks=heavy) for m in (["0"], ["0", TWO, TWO], [TWO] * 4)),
        ],
    )
    def test_neuron_masks(self, ray, monkeypatch, sharing, masks):
        monkeypatch.setenv("TRAIN_ENABLE_SHARE_NEURON_CORES_ACCELERATOR", sharing)
        variable = "NEURON_RT_VISIBLE_CORES"
        assert masks_at_backend_start(variable, len(masks), {"neuron_cores": 1}) == masks

    @pytest.mark.parametrize(
        ("strategy", "workers", "nodes"),
        [
            ("PACK", 5, 2),
            ("SPREAD", 3, 3),
            *(
                pytest.param(*case, marks=heavy)
                for case in [("PACK", 3, 1), ("PACK", 4, 1), ("SPREAD", 4, 4), ("SPREAD", 5, 4)]
            ),
            pytest.param("STRICT_PACK", 2, 1, marks=heavy),
            pytest.param("STRICT_SPREAD", 2, 2, marks=heavy),
        ],
    )
    def test_placement(self, ray, strategy, workers, nodes):
        with started(workers, placement_strategy=strategy) as (executor, _):
            assert len(set(nodes_of(executor))) == nodes

    def test_a_variable_overrides_the_strategy(self, monkeypatch):
        monkeypatch.setenv("TRAIN_ENABLE_WORKER_SPREAD", "1")
        assert train.ScalingConfig(placement_strategy="PACK")._request().strategy == "SPREAD"

    def test_a_selector_for_each_worker_and_the_ranks_that_follow(self, ray):
        def ranks():
            context = train.get_context()
            names = ("world_rank", "world_size", "local_rank", "local_world_size", "node_rank")
            return tuple(getattr(context, f"get_{name}")() for name in names)

        a, b = (node["NodeID"] for node in ray.nodes()[:2])
        selectors = [{"ray.io/node-id": node} for node in (a, b, a)]
        with started(3, label_selector=selectors) as (executor, _):
            assert nodes_of(executor) == [a, a, b]
            executor.start_training(ranks)
            assert executor.finish_training() == [(0, 3, 0, 2, 0), (1, 3, 1, 2, 0), (2, 3, 0, 1, 1)]

    def test_a_request_that_never_fits_meets_its_deadline(self, ray):
        options = {"placement_strategy": "STRICT_SPREAD", "start_deadline_s": 1}
        with pytest.raises(
            train.TrainingFailedError, match=r"5 workers with \{'CPU': 1\}.*4 nodes"
        ):
            train.BackendExecutor(train.BackendConfig(), 5, **options).start()
        eventually(
            lambda: {g["state"] for g in ray.util.placement_group_table().values()} == {"REMOVED"}
        )

    @pytest.mark.parametrize("captures", [True, pytest.param(False, marks=heavy)])
    def test_fit_inside_a_task_in_a_placement_group(self, ray, tmp_path, captures):
        def group_of_worker():
            import ray

            return ray.util.get_current_placement_group().id

        def live_groups():
            table = ray.util.placement_group_table()
            return [name for name, each in table.items() if each["state"] != "REMOVED"]

        group = ray.util.placement_group([{"CPU": 2}])
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
            group, placement_group_capture_child_tasks=captures
        )

        @ray.remote(num_cpus=1, scheduling_strategy=strategy)
        def task():
            config = train.RunConfig(storage_path=tmp_path)
            return train.DataParallelTrainer(group_of_worker, run_config=config).fit()

        assert (ray.get(task.remote()).return_value == group.id) == captures
        eventually(lambda: live_groups() == [group.id.hex()])
        ray.util.remove_placement_group(group)

    def test_an_accelerator_type_picks_the_nodes_and_a_runtime_env_arrives(self, ray, fit):
        def work():
            import ray

            return ray.get_runtime_context().get_node_labels()["size"], os.environ["GREETING"]

        options = {"placement_strategy": "STRICT_SPREAD", "accelerator_type": "A100"}
        environment = ray.runtime_env.RuntimeEnv(env_vars={"GREETING": "hello"})
        result = fit(work, train.ScalingConfig(2, **options), worker_runtime_env=environment)
        assert result.return_values == [("large", "hello")] * 2

    @heavy
    def test_a_data_config_leaves_a_ray_dataset_whole_and_sets_its_options(self, ray, fit):
        def work():
            shards = [train.get_dataset_shard(name) for name in ("train", "valid")]
            rows = [[row["id"] for row in shard.iter_rows()] for shard in shards]
            return rows, [each.get_context().execution_options.preserve_order for each in shards]

        options = train.DataConfig.default_ingest_options()
        options.preserve_order = True
        datasets = {name: ray.data.range(6, override_num_blocks=2) for name in ("train", "valid")}
        config = train.DataConfig(["train"], {"valid": options}, enable_shard_locality=False)
        values = fit(work, given={"datasets": datasets, "dataset_config": config}).return_values
        assert sorted(row for (own, _), _ in values for row in own) == list(range(6))
        assert [(rows[1], ordered) for rows, ordered in values] == [
            ([*range(6)], [False, True])
        ] * 2
        assert not datasets["valid"].context.execution_options.preserve_order

    @heavy
    def test_ray_data_shards(self, ray, fit):
        def work():
            return [row["id"] for row in train.get_dataset_shard("train").iter_rows()]

        datasets = {"train": ray.data.range(20, override_num_blocks=2)}
        first, second = fit(work, given={"datasets": datasets}).return_values
        assert len(first) == len(second)
        assert sorted(first + second) == list(range(20))


@heavy
def test_six_workers_on_uneven_nodes():
    with cluster_of(*({"num_cpus": n, "num_gpus": n} for n in (4, 1, 1))):
        masks = masks_at_backend_start("CUDA_VISIBLE_DEVICES", 6, {"GPU": 1})
    assert masks == ["0"] * 2 + [FOUR] * 4


@heavy
def test_a_changed_mask_restarts_all_workers(fit, tmp_path):
    def work():
        before = load(train.get_checkpoint(), "pid.json")
        while train.get_context().get_world_size() == 1:
            save({}, {"pid.json": os.getpid()})
            (tmp_path / "alone").touch()
            time.sleep(0.2)
        return os.environ["CUDA_VISIBLE_DEVICES"], before == os.getpid()

    with cluster_of({"num_gpus": 2}):
        import ray

        blocker = ray.util.placement_group([{"GPU": 1}])
        blocker.wait(30)
        scaling = train.ScalingConfig(
            num_workers=(1, 2), resources_per_worker={"GPU": 1}, elastic_resize_monitor_interval_s=0
        )
        run = in_background(lambda: fit(work, scaling, trainer=TorchTrainer))
        eventually((tmp_path / "alone").exists, 90)
        ray.util.remove_placement_group(blocker)
        assert run.result().return_values == [(TWO, False)] * 2


def in_background(call):
    """Ray's nodes can be started only from the main thread, so the run gets another."""
    thread = SerialExecutor("run")
    try:
        return thread.submit(call)
    finally:
        thread.stop()


@pytest.mark.heavy
def test_a_run_waits_for_nodes_then_shrinks_and_grows(fit, tmp_path, caplog, monkeypatch):
    """Rank 0's node dies in mid-epoch, and each sample is still covered exactly once."""

    def work():
        world, sampler = dist.get_world_size(), train.ResumableSampler(100_000, 3)
        if state := load(train.get_checkpoint(), "sampler.json"):
            sampler.load_state_dict(state)
        for step, batch in enumerate(sampler):
            dist.all_gather_object(batches := [None] * world, (batch, os.getpid()))
            sampler.advance()
            metrics = {"batches": [each for each, _ in batches], "pids": [p for _, p in batches]}
            save(metrics, {"sampler.json": sampler.state_dict()} if step % 3 == rank() == 0 else {})
            if step == 4 and rank() == 0 and (world == 3 or (tmp_path / "reached-3").exists()):
                (tmp_path / f"reached-{world}").write_text(node_id())
            if step == 4 and world == 3 and (tmp_path / "reached-2").exists():
                return
            time.sleep(0.05)

    def node_id():
        import ray

        return ray.get_runtime_context().get_node_id()

    def reached(world):
        path = tmp_path / f"reached-{world}"
        return eventually(lambda: path.exists() and path.read_text(), 60)

    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "1")
    with cluster_of({"num_cpus": 0}, {"num_cpus": 1}) as cluster:
        scaling = train.ScalingConfig(num_workers=(2, 3), elastic_resize_monitor_interval_s=0)
        config = train.FailureConfig(max_failures=1)
        run = in_background(lambda: fit(work, scaling, trainer=TorchTrainer, failure_config=config))
        eventually(lambda: "still trying" in caplog.text)
        for _ in range(2):
            add_node(cluster, num_cpus=1)
        doomed = reached(3)
        (node,) = (each for each in cluster.worker_nodes if each.node_id == doomed)
        cluster.remove_node(node, allow_graceful=False)
        reached(2)
        add_node(cluster, num_cpus=1)
        history = run.result().metrics_history

    assert "3 workers with {'CPU': 1} each are asked for" in caplog.text
    groups = list(dict.fromkeys(tuple(metrics["pids"]) for metrics in history))[-3:]
    (_, second, third), shrunk, grown = groups
    assert shrunk == (third, second) == grown[:2]
    seen = Counter(
        sample for metrics in history for batch in metrics["batches"] for sample in batch
    )
    order = next(iter(train.ResumableSampler(100_000, len(seen), rank=0, world_size=1)))
    assert seen == Counter(order)
