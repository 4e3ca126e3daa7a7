import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.comm import WorkerMetadata, devices
from rankwise.comm.devices._layout import local_ranks, rank_order
from rankwise.comm.devices._masks import ACCELERATORS, device_indices, mask_update
from rankwise.comm.runtime.platform.cores import share_of_cores

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
NEURON = "NEURON_RT_VISIBLE_CORES"


def worker(node, *gpus, pid=1):
    return WorkerMetadata(node, "127.0.0.1", "host", pid, {"GPU": list(gpus)} if gpus else {})


@pytest.mark.parametrize(
    ("variable", "text", "ids"),
    [
        (CUDA, "3,1", ["3", "1"]),
        (CUDA, " 3, 1, ", ["3", "1"]),
        (CUDA, "", []),
        (CUDA, "NoDevFiles", []),
        (CUDA, "0,2,-1,1", ["0", "2"]),
        (CUDA, "GPU-8932f937-d72c,MIG-GPU-8932/1/0", ["GPU-8932f937-d72c", "MIG-GPU-8932/1/0"]),
        (HIP, "GPU-dead,1", ["GPU-dead", "1"]),
        (NEURON, "0-2,8,10-11", ["0", "1", "2", "8", "10", "11"]),
        ("TPU_VISIBLE_CHIPS", "2,3", ["2", "3"]),
        ("ASCEND_RT_VISIBLE_DEVICES", "1", ["1"]),
        ("HABANA_VISIBLE_MODULES", "4,5", ["4", "5"]),
        ("ZE_AFFINITY_MASK", "0.1,1", ["0.1", "1"]),
    ],
)
def test_reading_a_mask(variable, text, ids):
    assert devices.visible_ids(variable, {variable: text}) == ids


@pytest.mark.parametrize("variable", [each.variable for each in ACCELERATORS])
@given(st.lists(st.integers(0, 63), unique=True))
def test_a_written_mask_reads_back(variable, ids):
    assert devices.visible_ids(variable, {}) is None
    assert devices.visible_ids(variable, mask_update(variable, ids, {})) == list(map(str, ids))


@pytest.mark.parametrize("text", ["3-1", "a", "0,,1", "0-999999999999"])
def test_a_bad_mask_is_named(text):
    with pytest.raises(ValueError, match=f"{NEURON}='{text}'"):
        devices.visible_ids(NEURON, {NEURON: text})


def test_an_unknown_variable_is_refused():
    with pytest.raises(ValueError, match="not a device mask"):
        devices.visible_ids("CUDA_VISIBLE_DEVICE", {})


@pytest.mark.parametrize("environ", [{HIP: "0", CUDA: "1"}, {HIP: "2", ROCR: "4,5"}])
def test_conflicting_rocm_masks_name_both_variables(environ):
    with pytest.raises(ValueError, match=".* conflicts with ".join(environ)):
        devices.visible_ids(HIP, environ)


def test_rocm_masks_combine():
    assert devices.visible_ids(HIP, {HIP: "1", CUDA: "1", ROCR: "4,5"}) == ["1"]
    assert devices.visible_ids(HIP, {ROCR: "4,5"}) == ["0", "1"]
    assert mask_update(HIP, [1], {CUDA: "0,1"}) == {HIP: "1", CUDA: "1"}


@pytest.mark.parametrize(
    ("workers", "masks"),
    [
        ([worker("a", "10"), worker("a", 2), worker("a", "0")], ["0,2,10"] * 3),
        ([worker("a", 0, 1), worker("a", 2, 3), worker("b", 0, 1)], ["0,1,2,3", "0,1,2,3", "0,1"]),
        ([worker("a", 0), worker("a", "0")], ["0", "0"]),
        ([worker("a", "GPU-b"), worker("a", "GPU-a")], ["GPU-a,GPU-b"] * 2),
    ],
)
def test_shared_masks(workers, masks):
    assert devices.shared_visible_ids(workers, "GPU") == masks


def test_a_worker_without_the_accelerator_is_named():
    with pytest.raises(ValueError, match=r"worker 1 \(pid 77 on host\) has no GPU"):
        devices.shared_visible_ids([worker("a", 0), worker("a", pid=77)], "GPU")


clusters = st.lists(st.builds(worker, st.sampled_from("abc"), st.integers(0, 12)), min_size=1)


@given(clusters)
def test_each_worker_finds_its_device_in_the_shared_mask(workers):
    for each, mask in zip(workers, devices.shared_visible_ids(workers, "GPU"), strict=True):
        (own,), visible = each.accelerator_ids["GPU"], devices.visible_ids(CUDA, {CUDA: mask})
        (index,) = device_indices([own], visible)
        assert visible[index] == str(own)


def test_nodes_are_told_apart_by_id():
    workers = [worker("a"), worker("b"), worker("a")]
    assert rank_order(workers) == [0, 2, 1]
    ranks = local_ranks([workers[index] for index in rank_order(workers)])
    assert [each.node_rank for each in ranks] == [0, 0, 1]
    assert [each.local_rank for each in ranks] == [0, 1, 0]
    assert [each.local_world_size for each in ranks] == [2, 2, 1]


@given(clusters)
def test_ranks_go_by_node_then_by_device(workers):
    nodes = [each.node_id for each in workers]
    keys = [(nodes.index(each.node_id), each.accelerator_ids["GPU"]) for each in workers]
    assert [keys[index] for index in rank_order(workers)] == sorted(keys)


@given(st.integers(1, 64), st.integers(1, 64))
def test_cores_are_shared_out(cores, processes):
    shares = [share_of_cores(cores, index, processes) for index in range(processes)]
    assert sum(shares) == max(cores, processes)
    assert max(shares) - min(shares) <= 1
