"""Which replica gets a request, and what each replica gets of the machines."""

import random
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.comm.runtime.platform import MemoryInfo, share_of_cores
from rankwise.comm.runtime.workers.gpu_allocation import WHOLE, allocate_gpus
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.cache_sizing import total_bytes
from rankwise.serve._engine.placement import ReplicaPlace, gpus_of_replica, nodes_by_replica
from rankwise.serve._engine.protocol import AddRequests, EngineRequest, PackedRequests
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._engine.survey import WorkerSurvey, plans_of_replicas
from rankwise.serve._frontend.replicas.routing import ReplicaLoad, block_hashes, route
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._step import SamplingMetadata
from testkit.models import tiny_checkpoint


def request_of(prompt, **fields):
    return EngineRequest(0, prompt, SamplingMetadata(), len(prompt) + 1, **fields)


def simulate(systems, replicas, clients, length=256, blocks=10_000):
    """Each client sends its next request when one ends, and the replicas end theirs in turn.

    Returns the cached tokens, and each replica's count of requests.
    """
    loads, queues = (
        [ReplicaLoad(blocks) for _ in range(replicas)],
        [deque() for _ in range(replicas)],
    )
    hits, counts, turn = 0, Counter(), 0
    for number, system in enumerate(systems):
        while sum(map(len, queues)) >= clients:
            if queues[turn := (turn + 1) % replicas]:
                loads[turn].sequences -= 1
                loads[turn].pending_tokens -= queues[turn].popleft()
        prompt = [system] * length + [number] * 20
        index, uncached = route(loads, block_hashes(request_of(prompt)), len(prompt))
        queues[index].append(uncached)
        hits, counts[index] = hits + len(prompt) - uncached, counts[index] + 1
    return hits, [counts[index] for index in range(replicas)]


@pytest.mark.parametrize("clients", [1, 4, 8, 16, 128])
@pytest.mark.parametrize("order", ["in turn", "shuffled"])
def test_eight_system_prompts_hit_as_on_one_replica_and_share_the_work(clients, order):
    systems = [*range(8)] * 16
    for seed in range(5 if order == "shuffled" else 1):
        if order == "shuffled":
            random.Random(seed).shuffle(systems)
        hits, counts = simulate(systems, 2, clients)
        assert hits >= 0.95 * simulate(systems, 1, clients)[0]
        assert max(counts) <= 0.6 * len(systems)


def test_a_batch_that_is_sorted_by_system_prompt_hits_as_on_one_replica():
    hits, counts = simulate(sorted([*range(8)] * 16), 2, 128)
    assert hits >= 0.95 * 8 * 15 * 256
    assert max(counts) <= 0.6 * 128


@pytest.mark.parametrize(("replicas", "clients"), [(2, 3), (2, 16), (2, 200), (4, 16), (8, 64)])
def test_one_system_prompt_does_not_keep_all_requests_on_one_replica(replicas, clients):
    _, counts = simulate([1] * 100 * replicas, replicas, clients, length=4096)
    assert max(counts) <= 125


def test_a_chat_templates_prefix_does_not_outweigh_one_request():
    assert simulate([1, 1], 2, 2, length=40)[1] == [1, 1]
    assert simulate([1, 1], 2, 1, length=40)[1] == [2, 0]


def test_a_long_prompt_that_waits_counts_as_load():
    loads = [ReplicaLoad(0), ReplicaLoad(0)]
    assert [route(loads, [], tokens)[0] for tokens in (2000, 1, 1, 1)] == [0, 1, 1, 1]


def test_a_full_cache_forgets_the_oldest_prompt_from_its_end():
    load, (old, new) = ReplicaLoad(3), (block_hashes(request_of([x] * 64)) for x in (1, 2))
    load.add(old, 0)
    load.add(new, 0)
    assert [load.candidate(each).cached_tokens for each in (old, new)] == [32, 64]


def test_blocks_are_shared_only_as_an_engine_shares_them():
    prompt = [1] * 70
    others = [{}, {"cache_salt": b"a"}, {"adapter": 0}]
    hashes = [block_hashes(request_of(prompt, **each)) for each in others]
    assert len({each for own in hashes for each in own}) == 6
    assert block_hashes(request_of([1] * 33)) == hashes[0][:1]


@given(st.lists(st.dictionaries(st.integers(0, 5), st.lists(st.integers(0, 9), max_size=2))))
def test_any_of_a_prompts_choices_reach_an_engine_with_their_own_tokens(prompts):
    requests = []
    for number, outputs in enumerate(prompts):
        first = request_of([number])
        for choice, output in sorted(outputs.items()):
            requests.append(first.for_choice(len(requests), choice))
            requests[-1].output = output
    packed = PackedRequests.of(AddRequests(requests))
    assert (packed.unpack().requests, len(packed.firsts)) == (requests, sum(map(bool, prompts)))


def test_replicas_spread_over_nodes_whole_and_only_those_of_a_lost_node_move():
    cpus = {"b": 4, "a": 4, "head": 0, "c": 4}
    homes = nodes_by_replica(cpus, 1, 2, [[], []])
    assert homes == [["a", "a"], ["b", "b"]]
    assert nodes_by_replica({"b": 4, "c": 4}, 1, 2, homes) == [["c", "c"], ["b", "b"]]
    assert nodes_by_replica({"b": 1}, 1, 2, homes) == [["b", "b"], ["b", "b"]]
    assert nodes_by_replica(dict.fromkeys("abcd", 2), 2, 2, [[], []]) == [[*"aabb"], [*"ccdd"]]


def test_replicas_on_one_machine_share_out_its_cores():
    machines, threads = [["a", "b"], ["a", "a"], ["b", "b"]], []
    for index, own in enumerate(machines):
        before, others = ReplicaPlace(index, [], machines, (0, 0)).workers_beside("a")
        count = own.count("a")
        threads += [share_of_cores(8, before + rank, others + count) for rank in range(count)]
    assert threads == [3, 3, 2]


@given(st.integers(2, 9), st.integers(1, 8), st.integers(1, 16))
def test_replicas_share_a_gpu_only_if_there_are_too_few(replicas, ranks, gpus):
    free = dict.fromkeys(map(str, range(gpus)), WHOLE)
    given = allocate_gpus(free, replicas, gpus_of_replica(replicas, ranks, gpus))
    used = Counter(gpu for each in given for gpu in each)
    assert max(used.values()) == -(-replicas // gpus)
    assert len(used) == replicas * ranks or gpus < replicas * ranks


def test_replicas_on_one_machine_share_out_its_memory():
    model = read_model(ModelSource(str(tiny_checkpoint("llama"))), trust_remote_code=False)[0]
    plan = make_plan(EngineOptions(data_parallel_size=2, max_num_seqs=10**6), model)

    def cache_bytes(machines):
        memory = [MemoryInfo(2**30, 2**30)]
        plans = plans_of_replicas([WorkerSurvey(plan, [x], [x], [x], memory) for x in machines])
        (size,) = {each.replica.cache_size for each in plans}
        return total_bytes(plan, size)

    assert 0.49 * 2**30 < cache_bytes("ab") <= 2**29
    assert 0.24 * 2**30 < cache_bytes("aa") <= 2**28
