"""The pure parts: ranking, rounds, retention, policies, the sampler and the settings."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise import train
from rankwise.comm import WorkerMetadata
from rankwise.comm.devices._layout import keep_ranks
from rankwise.train._controller import visible_devices
from rankwise.train._controller.policy import FailureCounts
from rankwise.train._controller.rounds import Round, Rounds, why_unpublishable
from rankwise.train._controller.stalls import find_stall
from rankwise.train._storage import retention
from rankwise.train._worker.protocol import CheckpointShard, Reported, TrainStatus


@given(st.sets(st.integers(0, 5)), st.integers(0, 8))
def test_survivors_keep_their_ranks_where_the_world_allows(ranks, newcomers):
    workers = keep_ranks({rank: rank for rank in ranks}, range(100, 100 + newcomers), 6)
    assert len(set(workers)) == len(workers) == min(6, len(ranks) + newcomers)
    assert ranks <= set(workers)
    assert all(workers[rank] == rank for rank in ranks if rank < len(workers))


@given(st.lists(st.integers(0, 2)))
def test_round_k_is_each_ranks_kth_report(senders):
    rounds, counts, taken = Rounds(3, first=10), [0] * 3, []
    for rank in senders:
        rounds.add(rank, counts[rank])
        counts[rank] += 1
        taken += iter(rounds.take, None)
        assert len(taken) == min(counts)
    rounds.return_values = dict.fromkeys(range(3))
    taken += iter(rounds.take, None)
    assert rounds.is_over
    assert taken == [
        Round(10 + k, [k if k < count else None for count in counts]) for k in range(max(counts))
    ]


def part(name, sharded=None, folder="f"):
    return Reported({}, CheckpointShard(folder, {name: 1}, sharded))


PLAIN = Reported({}, None)


@pytest.mark.parametrize(
    ("reports", "previous_ranks", "problem"),
    [
        ([part("a"), PLAIN], None, None),
        ([part("a"), None], {0}, None),
        ([part("a"), part("b"), PLAIN], None, None),
        ([part("same"), part("same"), None], None, None),
        ([part("a", sharded=False), None], {0, 1}, None),
        ([part("a"), None], {0, 1}, "no shard from rank 1"),
        ([part("a"), PLAIN], {0, 1}, "no shard from rank 1"),
        ([part("a"), part("b"), None], None, "no shard from rank 2"),
        ([PLAIN, part("b", sharded=True)], None, "no shard from rank 0"),
        ([part("a"), part("b", folder="g")], None, "different checkpoint_dir_names"),
    ],
)
def test_a_sharded_checkpoint_needs_every_shard(reports, previous_ranks, problem):
    found = why_unpublishable(Round(0, reports), previous_ranks)
    assert found is None if problem is None else problem in found


@given(
    st.lists(st.floats() | st.none(), min_size=1),
    st.integers(1, 4),
    st.sampled_from([("max", max), ("min", min)]),
)
def test_retention_spares_the_latest_and_the_best(scores, count, order):
    ranking = retention.Ranking(order[0])
    for index, score in enumerate(scores):
        ranking.add(index, retention.score_of({"a": {"b": score}}, "a/b"))
        ranking.take_surplus(count, lambda _: False)
    kept = ranking.oldest_first
    assert kept[-1] == len(scores) - 1
    assert min(count, len(scores)) <= len(kept) <= count + 1
    if numbers := [each for each in scores if each is not None and not math.isnan(each)]:
        assert scores[ranking.best] == order[1](numbers)


def test_preemptions_do_not_use_up_max_failures():
    config, counts = train.FailureConfig(max_failures=1), FailureCounts()
    for was_preempted in (True, False, True, True):
        counts = counts.after(was_preempted)
        assert counts.exceeded_limit(config) is None
    assert counts.after(False).exceeded_limit(config) == "max_failures"
    assert counts.exceeded_limit(train.FailureConfig(-1, 2)) == "max_preemption_failures"


def test_the_stuck_rank_is_the_one_that_is_not_waiting():
    waiting, busy, returned = (
        TrainStatus(True, 9, ""),
        TrainStatus(True, 0, ""),
        TrainStatus(False, 0, ""),
    )
    assert find_stall({0: waiting, 1: busy, 2: returned}, {}, [], 0).ranks == [1]
    assert find_stall({0: waiting, 1: returned}, {}, [], 0).ranks == [1]
    assert find_stall({0: waiting}, {1: 3.0}, [], 0).ranks == [1]
    assert not find_stall({0: busy, 1: busy}, {}, [0], 5).can_time_out
    assert find_stall({0: busy, 1: returned}, {}, [], 0) is None


@given(st.integers(4, 60), st.integers(1, 5), st.data())
def test_committed_steps_cover_each_sample_once_whatever_the_workers(size, batch, data):
    state, seen = None, [[], []]
    while not state or state["epoch"] < 2:
        world = data.draw(st.integers(1, 4))
        samplers = [
            train.ResumableSampler(size, batch, rank=r, world_size=world) for r in range(world)
        ]
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        epoch, length = samplers[0].epoch, len(samplers[0])
        read_ahead = list(zip(*samplers, strict=True))
        assert len(read_ahead) == length
        for step in read_ahead[: data.draw(st.integers(1, 4))]:
            seen[epoch] += itertools.chain(*step)
            for sampler in samplers:
                sampler.advance()
        state = samplers[-1].state_dict()
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(size))


def test_the_sampler_reshuffles_and_refuses_misuse():
    sampler = train.ResumableSampler(range(20), 20, rank=0, world_size=1)
    with pytest.raises(RuntimeError, match="more often"):
        sampler.advance()
    first = list(sampler)
    with pytest.raises(RuntimeError, match="without advance"):
        list(sampler)
    sampler.advance()
    assert list(sampler) != first
    with pytest.raises(ValueError, match="size 20, not 21"):
        train.ResumableSampler(21, 1, rank=0, world_size=1).load_state_dict(sampler.state_dict())


def test_variables_override_which_masks_are_shared(monkeypatch):
    everything = {"GPU": 1, "neuron_cores": 1, "NPU": 1}
    assert visible_devices.shared_variables({"CPU": 1}, True) == []
    assert "CUDA_VISIBLE_DEVICES" not in visible_devices.shared_variables(everything, False)
    monkeypatch.setenv("TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES", "1")
    for name in ("HIP_VISIBLE_DEVICES", "NEURON_CORES_ACCELERATOR", "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.setenv(f"TRAIN_ENABLE_SHARE_{name}", "0")
    assert visible_devices.shared_variables(everything, False) == ["CUDA_VISIBLE_DEVICES"]
    monkeypatch.setenv("TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES", "maybe")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        visible_devices.shared_variables(everything, False)


def test_an_amd_workers_mask_goes_to_hips_variable(monkeypatch):
    monkeypatch.setattr("os.environ", environ := {"HIP_VISIBLE_DEVICES": "1"})
    workers = [WorkerMetadata("a", "", "", 0, {"GPU": [index]}) for index in (1, 0)]
    visible_devices.apply_masks(
        visible_devices.shared_masks(workers, visible_devices.shared_variables({"GPU": 1}, True))[0]
    )
    assert environ == {"HIP_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: train.ScalingConfig(num_workers=0), "at least 1"),
        (lambda: train.ScalingConfig(num_workers=(3, 2)), r"\(min, max\)"),
        (lambda: train.ScalingConfig(num_workers=2, label_selector=[{}]), "1 selectors for 2"),
        (lambda: train.ScalingConfig(num_workers=(1, 2), label_selector=[{}] * 2), "one dict"),
        (lambda: train.ScalingConfig(placement_strategy="NEAR"), "must be one of"),
        (lambda: train.ScalingConfig(use_gpu=True, resources_per_worker={"GPU": 0}), "no GPU"),
        (lambda: train.FailureConfig(max_failures=-2), "at least -1"),
        (lambda: train.CheckpointConfig(num_to_keep=0), "at least 1"),
        (lambda: train.RunConfig(name="../elsewhere"), "no slash"),
        (lambda: train.DataParallelTrainer(lambda a, b: 0), "no argument or one"),
    ],
)
def test_bad_settings_are_refused(make, text):
    with pytest.raises(ValueError, match=text):
        make()


def test_the_workers_functions_need_a_training_function():
    for function in (train.get_context, train.get_checkpoint, lambda: train.report({})):
        with pytest.raises(RuntimeError, match="inside a training function"):
            function()
