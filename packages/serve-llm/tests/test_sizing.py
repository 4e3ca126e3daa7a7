"""Who holds what, where, and how large the cache is."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.comm import RankwiseError, SetupError
from rankwise.comm.runtime.platform.memory import MemoryInfo, free_memory
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine import cache_sizing
from rankwise.serve._engine.cache_sizing import cache_size, context_length, total_bytes
from rankwise.serve._engine.placement import gpu_share, nodes_by_rank
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.families.llama import LLAMA
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.sharding import MLP_BLOCK, shards
from rankwise.serve._models.spec import ExpertsSpec, ModelSpec

GIB = 2**30
EIGHT_B = ModelSpec(
    layers=32,
    hidden_size=4096,
    mlp_size=14336,
    heads=32,
    kv_heads=8,
    head_size=128,
    vocab_size=128256,
    max_positions=8192,
    norm_epsilon=1e-5,
    tied_embeddings=False,
    rope=None,
)
BLOCK_BYTES = 32 * 2 * 8 * 128 * 32 * 2


@given(st.integers(1, 32), st.integers(1, 32))
def test_shards_cover_the_model_once_and_are_cut_at_its_own_boundaries(tp, pp):
    stages = shards(EIGHT_B, tp, pp)
    assert [layer for stage in stages for layer in stage[0].layers] == list(range(32))
    assert all(stage[0].layers for stage in stages)
    for part, size in [("heads", 32), ("mlp", 14336), ("vocab", 128256)]:
        ranges = [getattr(shard, part) for shard in stages[0]]
        assert [r.start for r in ranges] + [size] == [0] + [r.stop for r in ranges]
    for shard in stages[0]:
        assert shard.mlp.start % MLP_BLOCK == 0
        assert set(shard.kv_heads) == {head // 4 for head in shard.heads}


@given(st.lists(st.integers(0, 8), min_size=1).filter(any), st.integers(1, 6), st.integers(1, 5))
def test_a_tensor_group_stays_inside_a_node_where_it_fits(counts, tp, pp):
    cpus = {f"node {index}": count for index, count in enumerate(counts)}
    nodes = nodes_by_rank(cpus, tp, pp)
    assert len(nodes) == tp * pp
    assert all(cpus[node] for node in nodes)
    assert len(list(itertools.groupby(nodes))) == len(set(nodes))  # as ranks are numbered
    if max(counts) >= tp:
        assert all(len(set(nodes[first : first + tp])) == 1 for first in range(0, tp * pp, tp))


def test_stages_spread_over_the_nodes():
    assert nodes_by_rank({"head": 0, "a": 32, "b": 32}, 2, 2) == ["a", "a", "b", "b"]
    assert nodes_by_rank({"a": 2, "b": 2}, 4, 1) == ["a", "a", "b", "b"]


@given(st.integers(1, 64), st.integers(1, 16))
def test_ranks_share_a_gpu_only_if_they_must_and_then_evenly(ranks, gpus):
    on_each = int(1 / gpu_share(ranks, gpus))
    assert (on_each - 1) * gpus < ranks <= on_each * gpus


def blocks(machines, free_gib, total_gib=80, **options):
    plan = make_plan(EngineOptions(**options), ModelInfo(None, LLAMA, EIGHT_B, "bfloat16"))
    memory = [MemoryInfo(gib * GIB, total_gib * GIB) for gib in free_gib]
    return cache_size(plan, machines, memory).blocks


def test_the_cache_takes_its_share_of_what_the_weights_leave():
    left = 32 * GIB - 2 * 8_030_261_248  # Llama 3 8B's published count of weights
    assert blocks("a", [32]) == pytest.approx(left / 2 / BLOCK_BYTES, rel=0.01)
    assert blocks("a", [32], gpu_memory_utilization=0.9) == pytest.approx(
        left * 0.9 / BLOCK_BYTES, rel=0.01
    )
    assert blocks("a", [32], kv_cache_memory_bytes=2 * GIB) == 2 * GIB // BLOCK_BYTES
    assert blocks("a", [320], max_num_seqs=2) == 2 * 8192 // 32


def test_ranks_on_one_machine_share_its_memory_and_the_tightest_machine_decides():
    assert blocks("aa", [32, 32], tensor_parallel_size=2) == blocks("a", [32])
    assert blocks("ab", [16, 500], tensor_parallel_size=2) == blocks("a", [32])


def test_on_a_gpu_the_share_is_of_the_whole_gpu_and_covers_everything(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def cache_gib(*homes_and_free, **options):
        return blocks(*homes_and_free, device="cuda", **options) * BLOCK_BYTES / GIB

    whole = cache_gib("a", [79])
    assert 1.5 < 72 - 2 * 8_030_261_248 / GIB - whole < 4
    assert cache_gib("a", [79], gpu_memory_utilization=0.5) == pytest.approx(whole - 32, abs=0.01)
    assert cache_gib("a", [52]) == pytest.approx(whole - 20, abs=0.01)  # another process has some
    assert cache_gib("a", [79], enforce_eager=True) == whole
    assert cache_gib("ab", [79, 79], tensor_parallel_size=2) > 2 * whole
    assert cache_gib("aa", [79, 79], tensor_parallel_size=2) < whole
    with pytest.raises(RankwiseError, match="add GPUs"):
        cache_gib("a", [16], 16)


@pytest.mark.parametrize(("tp", "pp", "peers"), [(1, 1, 0), (4, 1, 3), (1, 2, 1), (4, 2, 4)])
def test_a_rank_keeps_room_for_each_nccl_peer(monkeypatch, tp, pp, peers):
    """The last stage has the most: the stage before, and the ranks whose logits it gathers."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "max_num_seqs": 9999}
    rooms = [79] * (tp * pp - 1) + [30]

    block = BLOCK_BYTES / tp * len(shards(EIGHT_B, tp, pp)[-1][0].layers) / 32

    def last_ranks_bytes():
        return blocks(range(tp * pp), rooms, device="cuda", **layout) * block

    with_peers = last_ranks_bytes()
    monkeypatch.setattr(cache_sizing, "_PEER_BYTES", 0)
    assert last_ranks_bytes() - with_peers == pytest.approx(peers * GIB / 4, abs=BLOCK_BYTES)


def test_a_context_that_can_never_fit_is_refused():
    with pytest.raises(RankwiseError, match="may have 8192; lower max_model_len"):
        blocks("a", [16])


V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": "9000\n",
    "sys/fs/cgroup/pod/memory.current": "5000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 4000\ninactive_file 700\nactive_file 300\n",
}
# Inside a container, the group's own folder is mounted as the root.
V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500\n",
}


@pytest.mark.parametrize(
    ("files", "free"), [({"proc/self/cgroup": "0::/\n"}, 102400), (V2, 5000), (V1, 5500)]
)
def test_free_memory_heeds_cgroups(tmp_path, files, free):
    for name, text in {"proc/meminfo": "MemTotal: 200 kB\nMemAvailable: 100 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == free


def test_none_is_refused_for_a_count_that_must_have_a_value():
    assert EngineOptions(max_model_len=None).max_model_len is None
    with pytest.raises(SetupError, match=r"tensor_parallel_size .* not None"):
        EngineOptions(tensor_parallel_size=None)


def test_auto_is_the_longest_context_that_the_cache_holds():
    def length(size, **options):
        options = EngineOptions(max_model_len=-1, kv_cache_memory_bytes=size, **options)
        plan = make_plan(options, ModelInfo(None, LLAMA, EIGHT_B, "bfloat16"))
        return context_length(plan, cache_size(plan, ["a"], []))

    # A token takes 128 KiB.
    assert (length(GIB // 4), length(9 * GIB)) == (2048, EIGHT_B.max_positions)
    assert length(GIB, enable_chunked_prefill=False, max_num_batched_tokens=100) == 100
    with pytest.raises(SetupError, match="room for 0 tokens"):
        length(1000)


def windowed(windows, size, **options):
    spec = replace(EIGHT_B, windows=windows * (32 // len(windows)))
    options = EngineOptions(kv_cache_memory_bytes=size, **options)
    plan = make_plan(options, ModelInfo(None, LLAMA, spec, "bfloat16"))
    found = cache_size(plan, ["a"], [])
    assert total_bytes(plan, found) <= size * len(plan.shards)
    return found, context_length(plan, found)


def test_layers_that_slide_need_only_the_blocks_that_a_chunk_sees():
    """A window of 512 and a chunk of 512 touch 33 blocks. The whole context takes 256."""
    assert windowed((512,), 33 * BLOCK_BYTES) == ((33, 0), 8192)
    assert windowed((512,), 32 * BLOCK_BYTES, max_model_len=-1) == ((32, 0), 1024)
    mixed, least = (512, 512, 512, None), (256 + 3 * 33) * BLOCK_BYTES // 4
    assert windowed(mixed, least) == ((256, 33), 8192)
    assert windowed(mixed, least - 1, max_model_len=-1) == ((255, 33), 8160)
    with pytest.raises(SetupError, match="room for 8160 tokens"):
        windowed(mixed, least - 1)
    with pytest.raises(SetupError, match="room for 0 tokens"):
        windowed(mixed, 1000, max_model_len=-1)


def test_short_sequences_find_as_many_blocks_in_both_pools():
    mixed = (512, 512, 512, None)
    assert windowed(mixed, 400 * BLOCK_BYTES)[0] == (400, 400)
    assert windowed(mixed, 400 * BLOCK_BYTES, max_num_seqs=8)[0] == (808, 8 * 33)
    assert windowed(mixed, 400 * BLOCK_BYTES, max_model_len=512)[0] == (400, 0)


@given(st.integers(1, 32), st.integers(1, 20), st.booleans())
def test_each_block_of_each_expert_has_one_rank(tp, count, deals):
    experts = ExpertsSpec(count=count, per_token=1, size=700, renormalises=True)
    (stage,) = shards(replace(EIGHT_B, experts=experts), tp, 1, deals)
    held = [(e, i) for shard in stage for e in shard.experts for i in shard.expert_mlp[::MLP_BLOCK]]
    assert sorted(held) == list(itertools.product(range(count), range(0, 700, MLP_BLOCK)))
    assert all(len(shard.expert_mlp) == 700 for shard in stage) or not deals
