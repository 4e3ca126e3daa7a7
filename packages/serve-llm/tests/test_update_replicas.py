"""Giving replicas new weights. The reference is a fresh engine on the saved checkpoint."""

import contextlib
import functools
import gc
import shutil
from unittest import mock

import psutil
import pytest
from safetensors.torch import load_file

from rankwise import comm
from rankwise.comm.runtime.resharding import transfer
from rankwise.serve import LLM, LoRARequest, SetupError
from rankwise.serve._weight_update import backup, shared_backup
from rankwise.serve._weight_update.protocol import AskNeeds, StageWeights, UseWeights
from testkit.adapters import tiny_adapter, tiny_peft_model
from testkit.clusters import ray_cluster
from testkit.models import reference_model, tiny_checkpoint
from testkit.processes import eventually
from testkit.pushes import other_weights, saved
from testkit.updates import COMMON, KEY, POLICY, QUERY, UP, ask, fresh_answer, generate

heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def folder():
    return tiny_checkpoint("qwen2")  # its embeddings are tied


@pytest.fixture(scope="module")
def llm(folder):
    layout = {"data_parallel_size": 2, "tensor_parallel_size": 2}
    with LLM(folder, max_restarts=100, **layout, **COMMON) as llm:
        yield llm


@pytest.fixture(scope="module")
def models(folder):
    """The second is the first after a partial update."""
    first = other_weights(folder, seed=1)
    return first, first | {QUERY: -first[QUERY]}


@pytest.fixture(scope="module")
def expected(folder, models, tmp_path_factory):
    parent = tmp_path_factory.mktemp("references")
    return functools.cache(lambda index: fresh_answer(saved(models[index], folder, parent)))


def replicas_of(llm):
    return llm._service.engine_client


def if_serving(replica):
    return [replica] if replica.state == "serving" else []


def on_each(llm, function=ask, *arguments):
    """As soon as a replica takes requests at all, whether or not it has caught up."""
    replicas, results = replicas_of(llm), []
    for replica in replicas.replicas:
        only = functools.partial(if_serving, replica)
        with mock.patch.object(replicas._dispatcher, "candidates", only):
            results.append(function(llm, *arguments))
    return results


def process_of(llm, index, role):
    engine = psutil.Process(replicas_of(llm).replicas[index].engine_pid)
    if role == "engine":
        return engine
    return next(each for each in engine.children(recursive=True) if not each.children())


def kill(llm, index, role):
    """Returns once the frontend knows."""
    replica, restarts = replicas_of(llm).replicas[index], replicas_of(llm).stats.restarts
    process_of(llm, index, role).kill()
    eventually(lambda: replica.state != "serving" or replicas_of(llm).stats.restarts > restarts)


@contextlib.contextmanager
def at_moment(llm, moment, strike):
    """Calls `strike` once in the block, just before that step of an update."""
    replicas, strikes = replicas_of(llm), [strike]
    owner, name, kind = {
        "asking": (replicas, "send_to", AskNeeds),
        "transfer": (transfer, "_put", object),
        "staging": (replicas, "send_to", StageWeights),
        "draining": (replicas, "is_drained", object),
        "swap": (replicas, "broadcast", UseWeights),
    }[moment]
    original = getattr(owner, name)

    def striking(*arguments):
        if strikes and (kind is object or isinstance(arguments[-1], kind)):
            strikes.pop()()
        return original(*arguments)

    with mock.patch.object(owner, name, striking):
        yield
    assert not strikes


def test_an_update_reaches_every_replica_and_drops_its_prefix_cache(llm, models, expected):
    on_each(llm)
    assert [each.num_cached_tokens for each in on_each(llm, generate)] == [64, 64]
    assert llm.update_weights(models[0]) == "weights-1"
    results = on_each(llm, generate)
    assert [(x.num_cached_tokens, x.outputs[0].logprobs) for x in results] == [(0, expected(0))] * 2
    assert llm.update_weights({QUERY: models[1][QUERY]}, partial=True) == "weights-2"
    assert on_each(llm) == [expected(1)] * 2 != [expected(0)] * 2


def test_the_weights_are_sent_once_and_held_once(llm, models):
    with mock.patch.object(transfer, "_put", wraps=transfer._put) as put:
        llm.update_weights(models[0])
    model_bytes = 2 * sum(each.numel() for each in models[0].values())
    assert 1 <= sum(call.args[1].nbytes for call in put.call_args_list) / model_bytes < 1.1
    on_each(llm)
    copy = {each.address.name for each in replicas_of(llm).pushes._backup.copy.values()}
    for index in range(2):
        mapped = " ".join(each.path for each in process_of(llm, index, "engine").memory_maps())
        assert all(name in mapped for name in copy)


def test_a_failed_update_changes_no_replica(llm, models, expected):
    version, new = llm.update_weights(models[0]), models[1]
    for weights, message in [
        (new | {"lm_head.weight": -new["model.embed_tokens.weight"]}, "differs from the embedding"),
        (new | {UP: new[UP].to_sparse()}, "the weights can't be sent"),
    ]:
        with pytest.raises(comm.RankwiseError, match=message):
            llm.update_weights(weights)
        assert on_each(llm) == [expected(0)] * 2
    assert llm.update_weights(new) == f"weights-{int(version[8:]) + 1}"
    assert on_each(llm) == [expected(1)] * 2


def test_an_adapter_is_refused_while_the_replicas_have_a_merged_one(llm, folder, models):
    llm.update_weights(model := tiny_peft_model(folder, seed=1))
    version = llm.update_weights({UP: models[0][UP]}, partial=True)
    with pytest.raises(SetupError, match=f"{version} has an adapter merged in"):
        llm.update_weights(model, adapter="policy")
    version = llm.update_weights(models[0])
    assert llm.update_weights(model, adapter="policy").startswith(f"{version}+adapter-")


def test_an_engine_that_dies_in_an_update_comes_back_with_it(llm, folder, models, expected):
    llm.update_weights(models[0])
    llm.update_weights(tiny_peft_model(folder, seed=2), adapter="policy")
    with at_moment(llm, "staging", process_of(llm, 0, "engine").kill):
        llm.update_weights({QUERY: models[1][QUERY]}, partial=True)
    assert ask(llm) == expected(1)
    assert on_each(llm) == [expected(1)] * 2
    adapted = ask(llm, LoRARequest("", 2, tiny_adapter(folder, seed=2)))
    assert on_each(llm, ask, POLICY) == [adapted] * 2 != [expected(1)] * 2


@heavy
@pytest.mark.parametrize("moment", ["asking", "transfer", "staging", "draining", "swap"])
@pytest.mark.parametrize(
    ("role", "partial"), [("worker", False), ("worker", True), ("engine", False)]
)
def test_a_death_at_any_moment_fails_no_update(llm, models, expected, moment, role, partial):
    llm.update_weights(models[0])
    on_each(llm)
    restarts = replicas_of(llm).stats.restarts
    with at_moment(llm, moment, process_of(llm, 0, role).kill):
        llm.update_weights({QUERY: models[1][QUERY]} if partial else models[1], partial=partial)
    assert ask(llm) == expected(1)
    eventually(lambda: replicas_of(llm).stats.restarts > restarts)
    assert on_each(llm) == [expected(1)] * 2


@heavy
@pytest.mark.parametrize(("moment", "index"), [("staging", 0), ("draining", 1)])
def test_when_every_replica_dies_all_come_back_on_one_version(llm, models, expected, moment, index):
    llm.update_weights(models[0])
    on_each(llm)
    failing = pytest.raises(comm.RankwiseError, match=r"every replica failed .* replica [01]")
    with (
        at_moment(llm, moment, lambda: [kill(llm, 0, "engine"), kill(llm, 1, "worker")]),
        contextlib.nullcontext() if index else failing,
    ):
        llm.update_weights(models[1])
    assert ask(llm) == expected(index)
    assert on_each(llm) == [expected(index)] * 2


@heavy
def test_a_replica_that_lags_behind_many_updates_catches_up(llm, models, expected):
    """Its workers restart, and meanwhile the memory that its commands name is used or freed."""
    llm.update_weights(models[1])
    on_each(llm)
    engine, replica = process_of(llm, 1, "engine"), replicas_of(llm).replicas[1]
    process_of(llm, 1, "worker").kill()
    eventually(lambda: replica.state == "restarting")
    engine.suspend()
    try:
        for _ in range(3):
            llm.update_weights({name: -each for name, each in models[0].items()})
            llm.update_weights({KEY: models[0][KEY]}, partial=True)
        llm.update_weights(models[0])
        llm.update_weights({QUERY: models[1][QUERY]}, partial=True)
        assert replica.state == "restarting"
    finally:
        engine.resume()
    assert on_each(llm) == [expected(1)] * 2


@heavy
@pytest.mark.parametrize("has_room_for_one", [False, True])
def test_without_a_copy_a_lost_replica_waits_for_a_whole_update(
    llm, models, expected, has_room_for_one
):
    for _ in range(2):
        llm.update_weights(models[0])
    on_each(llm)
    replicas = replicas_of(llm)
    if has_room_for_one:  # so the old copy goes first, and then the update fails
        with (
            mock.patch.object(shared_backup, "plan_backup", return_value=backup.BackupPlan(1, 1)),
            pytest.raises(comm.RankwiseError, match="can't be sent"),
        ):
            llm.update_weights(models[1] | {UP: models[1][UP].to_sparse()})
    else:
        with mock.patch.object(shared_backup, "usable_memory", return_value=-(2**40)):
            llm.update_weights(models[0])
    with pytest.raises(comm.RankwiseError, match="no room for that; push the whole model"):
        llm.update_weights({QUERY: models[1][QUERY]}, partial=True)
    assert on_each(llm) == [expected(0)] * 2
    kill(llm, 0, "engine")
    eventually(lambda: replicas.replicas[0].stats.loss, 100)
    assert [ask(llm), ask(llm), replicas.stats.loss] == [expected(0), expected(0), None]
    kill(llm, 1, "worker")
    with pytest.raises(comm.RankwiseError, match=r"weights-\d+ was lost"):
        ask(llm)
    eventually(lambda: replicas.stats.loss)
    llm.update_weights(models[1])
    assert replicas.stats.loss is None
    assert on_each(llm) == [expected(1)] * 2


def test_an_update_without_room_on_the_frontends_host_is_refused(llm, models, expected):
    llm.update_weights(models[0])
    llm.update_weights({QUERY: models[0][QUERY]}, partial=True)  # which frees the spare memory
    with mock.patch.object(shared_backup, "free_memory", return_value=1000):
        with pytest.raises(comm.RankwiseError, match=r"needs [\d,]+ bytes .* has 1,000; free"):
            llm.update_weights(models[1])
        with pytest.raises(comm.RankwiseError, match="no room for that"):
            llm.update_weights({QUERY: models[1][QUERY]}, partial=True)
    assert on_each(llm) == [expected(0)] * 2


@heavy
def test_updates_leave_no_memory_threads_or_descriptors_behind(llm, models):
    on_each(llm)
    processes = [psutil.Process(), process_of(llm, 0, "engine"), process_of(llm, 0, "worker")]

    def use(rounds):
        for _ in range(rounds):
            llm.update_weights(models[0])
            llm.update_weights({QUERY: models[0][QUERY]}, partial=True)
        on_each(llm)

    def held():
        return [(x.num_threads(), x.num_fds(), x.memory_info().vms // 2**27) for x in processes]

    use(10)
    gc.collect()
    gc.disable()  # memory this large must not wait for a collection
    try:
        before = sum(held(), ())
        use(20)
        eventually(lambda: all(x <= y + 1 for x, y in zip(sum(held(), ()), before, strict=True)))
    finally:
        gc.enable()
    for _ in range(2):
        llm.update_weights(models[0])
    with mock.patch.object(backup, "share") as share:
        llm.update_weights(models[1])
    share.assert_not_called()


@heavy
def test_partial_updates_over_the_checkpoint_and_then_without_it(tmp_path):
    original, options = tiny_checkpoint("mixtral"), {"quantization": "q8_0"}
    folder = shutil.copytree(original, tmp_path / "model")
    weights, new = load_file(folder / "model.safetensors"), other_weights(folder, seed=1)

    def check(llm):
        expected = [fresh_answer(saved(weights, original, tmp_path), **options)] * 2
        assert on_each(llm) == expected
        kill(llm, 0, "engine")
        kill(llm, 1, "worker")
        assert on_each(llm) == expected

    layout = {"data_parallel_size": 2, "pipeline_parallel_size": 2}
    with LLM(folder, max_restarts=2, **COMMON, **layout, **options) as llm:
        for names in (["lm_head.weight"], sorted(new)[::3], sorted(new)[1::3]):
            llm.update_weights(some := {name: new[name] for name in names}, partial=True)
            weights |= some
        check(llm)
        # transformers has fused the experts, and the partial update names single ones.
        weights = other_weights(folder, seed=2)
        llm.update_weights(reference_model(saved(weights, original, tmp_path)))
        (folder / "model.safetensors").unlink()
        llm.update_weights(some, partial=True)
        weights |= some
        check(llm)


@heavy
def test_one_replicas_refusal_fails_the_update_for_all(folder, models, tmp_path):
    """The checkpoint, from which a partial update takes the keys, has been written again."""
    own = shutil.copytree(folder, tmp_path / "model")
    with LLM(own, data_parallel_size=2, **COMMON) as llm:
        before = on_each(llm)
        shutil.copy(saved(models[0], folder, tmp_path) / "model.safetensors", own)
        with pytest.raises(comm.RankwiseError, match=r"replica \d: .* has changed or is gone"):
            llm.update_weights({QUERY: models[1][QUERY]}, partial=True)
        assert on_each(llm) == before
        assert llm.update_weights(models[0]) == "weights-1"


@heavy
def test_replicas_on_ray_nodes_outlive_one(folder, models, expected):
    layout = {"data_parallel_size": 2, "distributed_executor_backend": "ray"}
    with (
        ray_cluster({"num_cpus": 0}, {"num_cpus": 2}, {"num_cpus": 2}) as cluster,
        LLM(folder, max_restarts=2, **layout, **COMMON) as llm,
    ):
        llm.update_weights(models[0])
        assert on_each(llm) == [expected(0)] * 2
        node = next(iter(cluster.worker_nodes))
        with at_moment(llm, "staging", lambda: cluster.remove_node(node, allow_graceful=False)):
            llm.update_weights({QUERY: models[1][QUERY]}, partial=True)
        eventually(lambda: replicas_of(llm).stats.restarts)
        assert on_each(llm) == [expected(1)] * 2
