"""Giving an `LLM` new weights. The reference is a fresh engine on the saved checkpoint."""

import copy
import gc
import itertools
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from safetensors.torch import load_file

from rankwise import comm
from rankwise.comm.runtime.resharding import transfer
from rankwise.serve import LLM, LoRARequest, RequestError, SetupError
from rankwise.serve._api.app import _add_status_routes
from rankwise.serve._engine.cache_sizing import total_bytes
from rankwise.serve._engine.executor import Executor
from rankwise.serve._log import logger
from rankwise.serve._weight_update import backup, update
from rankwise.serve._weight_update.receiver import WeightReceiver
from testkit.adapters import tiny_adapter, tiny_peft_model
from testkit.clusters import ray_cluster
from testkit.models import reference_model, tiny_checkpoint
from testkit.processes import eventually
from testkit.pushes import join_ranks, other_weights, saved, wrapped
from testkit.updates import COMMON, KEY, POLICY, QUERY, UP, ask, fresh_answer, generate

heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def folder():
    return tiny_checkpoint("qwen2")  # its embeddings are tied


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, tensor_parallel_size=2, max_restarts=100, **COMMON) as llm:
        yield llm


def workers_of(llm):
    workers = llm._service.engine_client.engine.executor.group.workers
    return [psutil.Process(worker.metadata.pid) for worker in workers]


def health(llm):
    _add_status_routes(app := FastAPI(), llm._service, metrics=None)
    return TestClient(app).get("/health")


def test_new_weights_equal_a_fresh_engine_and_drop_the_prefix_cache(llm, folder, tmp_path):
    changed, before = saved(other_weights(folder, seed=1), folder, tmp_path), ask(llm)
    assert generate(llm).num_cached_tokens == 64
    version = llm.update_weights(torch.compile(reference_model(changed)))
    after = generate(llm)
    assert after.num_cached_tokens == 0
    assert after.outputs[0].logprobs == fresh_answer(changed) != before
    assert llm.update_weights(other_weights(folder, seed=1)) == f"weights-{int(version[8:]) + 1}"
    assert ask(llm) == after.outputs[0].logprobs


def test_partial_updates_add_up_to_a_whole_one(llm, folder):
    old, new = other_weights(folder, seed=2), other_weights(folder, seed=3)
    llm.update_weights(old)
    answers = [ask(llm)]
    for names in (
        [QUERY, UP],
        [KEY],
        ["model.embed_tokens.weight", QUERY.replace("weight", "bias")],
    ):
        llm.update_weights(some := {name: new[name] for name in names}, partial=True)
        old |= some
        assert ask(llm) not in answers
        answers.append(ask(llm))
    llm.update_weights(old)
    assert ask(llm) == answers[-1]


@pytest.mark.parametrize(
    ("edit", "partial", "message"),
    [
        (lambda w: {UP: w[UP]}, False, "lacks the weight .* or give partial=True"),
        (lambda w: {}, True, "has none of the model's weights"),
        (lambda w: {UP: w[UP], "up.weight": w[UP]}, True, "up.weight, which the model has no"),
        (lambda w: {UP: w[UP].T}, True, rf"{UP} as \(90, 300\)"),
        (
            lambda w: {"lm_head.weight": w["model.embed_tokens.weight"]},
            True,
            "the tied lm_head.weight without model.embed_tokens.weight",
        ),
        (
            lambda w: w | {"lm_head.weight": -w["model.embed_tokens.weight"]},
            True,
            "lm_head.weight differs from the embedding",
        ),
        (lambda w: w | {UP: w[UP].to_sparse()}, False, "the weights can't be sent"),
    ],
)
def test_a_bad_update_changes_nothing(llm, folder, edit, partial, message):
    before = ask(llm)
    with pytest.raises(comm.RankwiseError, match=message):
        llm.update_weights(edit(other_weights(folder, seed=4)), partial=partial)
    assert ask(llm) == before


def test_ctrl_c_leaves_the_old_weights(llm, folder):
    before, weights = ask(llm), other_weights(folder, seed=5)
    pieces, put, has_raised = itertools.count(), transfer._put, threading.Event()

    def interrupting(*arguments):
        if next(pieces) == 10:
            os.kill(os.getpid(), signal.SIGINT)
            has_raised.wait(100)
        return put(*arguments)

    with mock.patch.object(transfer, "_put", interrupting), pytest.raises(KeyboardInterrupt):
        llm.update_weights(weights)
    has_raised.set()
    assert ask(llm) == before
    llm.update_weights(weights)
    assert ask(llm) != before


def test_updates_from_several_threads_take_turns(llm, folder):
    models, answers = [other_weights(folder, seed) for seed in (6, 7, 8)], []
    for model in models:
        llm.update_weights(model)
        answers.append(ask(llm))
    with ThreadPoolExecutor(3) as pool:
        numbers = [int(version[8:]) for version in pool.map(llm.update_weights, models)]
    assert len(set(numbers)) == 3
    assert ask(llm) == answers[numbers.index(max(numbers))]


def test_a_peft_model_is_merged_as_peft_does_and_left_alone(llm, folder):
    model = tiny_peft_model(folder, seed=1)
    state = copy.deepcopy(model.state_dict())
    llm.update_weights(model)
    answer = ask(llm)
    assert all(state[name].equal(x) for name, x in model.state_dict().items())
    llm.update_weights(load_file(folder / "model.safetensors"))
    assert ask(llm) != answer
    llm.update_weights(model.merge_and_unload())
    assert ask(llm) == answer


def test_an_adapter_equals_the_saved_one_and_replaces_its_namesake(llm, folder):
    plain, answers = ask(llm), []
    for seed, config in enumerate([{}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}]):
        model = tiny_peft_model(folder, seed, **config)
        assert "+adapter-" in llm.update_weights(model, adapter="policy")
        model.requires_grad_(False).apply(lambda x: [p.zero_() for p in x.parameters()])
        assert generate(llm, POLICY).num_cached_tokens == 0
        answers.append(ask(llm, POLICY))
        assert answers[-1] == ask(llm, LoRARequest("", 2, tiny_adapter(folder, seed, **config)))
    assert answers[0] != answers[1] != plain == ask(llm)
    for config, message in [({"use_dora": True}, "uses DoRA"), ({"r": 65}, "has rank 65")]:
        with pytest.raises(SetupError, match=message):
            llm.update_weights(tiny_peft_model(folder, **config), adapter="policy")
    with pytest.raises(SetupError, match="is the base model's name"):
        llm.update_weights(model, adapter=str(folder))
    assert ask(llm, POLICY) == answers[1]


def test_an_adapter_never_applies_on_top_of_a_merged_one(llm, folder):
    model, weights = tiny_peft_model(folder, seed=1), load_file(folder / "model.safetensors")
    llm.update_weights(model)
    version = llm.update_weights({UP: weights[UP]}, partial=True)
    with pytest.raises(SetupError, match=f"{version} has an adapter merged in, .* 'policy'"):
        llm.update_weights(model, adapter="policy")
    llm.update_weights(weights)
    llm.update_weights(model, adapter="policy")
    assert ask(llm, POLICY) == ask(llm, LoRARequest("", 2, tiny_adapter(folder, seed=1)))


def test_no_part_of_a_peft_model_or_of_the_call_is_ignored(llm, folder):
    model = tiny_peft_model(folder)
    for adapter in (None, "policy"):
        with model.disable_adapter(), pytest.raises(ValueError, match="adapter is disabled"):
            llm.update_weights(model, adapter=adapter)
    with pytest.raises(ValueError, match="leave out partial"):
        llm.update_weights(model, partial=True)
    model.base_model.model.model.norm.requires_grad_(True)
    with pytest.raises(SetupError, match=r"model\.norm\.weight needs a gradient"):
        llm.update_weights(model, adapter="policy")


def test_many_adapter_names_get_one_warning(llm, folder):
    model = tiny_peft_model(folder, target_modules=["q_proj"])
    with mock.patch.object(logger, "warning") as warning:
        for name in ["policy"] * 40:
            llm.update_weights(model, adapter=name)
        warning.assert_not_called()
        for step in range(40):
            llm.update_weights(model, adapter=f"step-{step}")
    warning.assert_called_once()
    assert "under one name" in warning.call_args.args[0]


def test_the_backup_leaves_a_margin_and_the_untouched_kv_cache(llm, folder):
    engine, weights = llm._service.engine_client.engine, other_weights(folder, seed=1)
    llm.update_weights(weights)
    ask(llm)
    cache, margin = total_bytes(engine._plan, engine._cache_size), 256 * 2**20
    assert 0.9 * cache < sum(engine._untouched_cache()) < cache
    for free in (margin + cache // 2, margin // 2 + cache):
        with (
            mock.patch.object(update, "free_memory", return_value=free),
            pytest.raises(comm.RankwiseError, match="no room for that"),
        ):
            llm.update_weights({UP: weights[UP]}, partial=True)
    with mock.patch.object(update, "free_memory", return_value=2 * (margin + cache)):
        llm.update_weights({UP: weights[UP]}, partial=True)


def test_whole_updates_soon_need_no_fresh_memory_and_spare_the_backup(llm, folder):
    old, new = other_weights(folder, seed=1), other_weights(folder, seed=2)
    for weights in (new, old):
        llm.update_weights(weights)
    before = ask(llm)
    with mock.patch.object(backup, "share") as share, mock.patch.object(update, "allocate") as copy:
        for weights in (new, new, old):
            llm.update_weights(weights)
        with pytest.raises(comm.RankwiseError, match="differs from the embedding"):
            llm.update_weights(new | {"lm_head.weight": -new["model.embed_tokens.weight"]})
    assert share.call_count == copy.call_count == 0
    llm.update_weights({QUERY: old[QUERY]}, partial=True)  # the keys come from the backup
    assert ask(llm) == before


@heavy
@pytest.mark.parametrize("method", ["wanted", "open", "has_arrived", "back_up", "swap_some"])
@pytest.mark.parametrize("partial", [False, True])
def test_a_worker_that_dies_in_an_update_comes_back_on_the_old_version(
    llm, folder, method, partial
):
    llm.update_weights(other_weights(folder, seed=9))
    before, weights, call = ask(llm), other_weights(folder, seed=10), Executor.call_receivers
    victims = [workers_of(llm)[1]]

    def killing(executor, task, function, *by_rank):
        """After the call, so that the other worker has swapped and the victim has yet to say so."""
        results = call(executor, task, function, *by_rank)
        if victims and getattr(function, "func", function) is getattr(WeightReceiver, method):
            victims.pop().kill()
            return [False, False] if method == "swap_some" else results
        return results

    with (
        mock.patch.object(Executor, "call_receivers", killing),
        pytest.raises(comm.RankwiseError, match="rank 1"),
    ):
        llm.update_weights({QUERY: weights[QUERY]} if partial else weights, partial=partial)
    assert not victims
    assert ask(llm) == before


@heavy
def test_a_worker_that_dies_while_it_is_restored_is_restored_again(llm, folder):
    llm.update_weights(other_weights(folder, seed=11))
    before, call, kills = ask(llm), Executor.call_receivers, []

    def killing(executor, task, function, *by_rank):
        if function is WeightReceiver.swap_some and not kills:
            kills.append(workers_of(llm)[0].kill())
        return call(executor, task, function, *by_rank)

    with mock.patch.object(Executor, "call_receivers", killing):
        workers_of(llm)[1].kill()
        assert ask(llm) == before
    assert kills


@heavy
def test_without_room_for_a_backup_a_restart_serves_nothing_until_the_next_update(llm, folder):
    weights = other_weights(folder, seed=12)
    llm.update_weights(weights)
    before = ask(llm)
    with mock.patch.object(update, "free_memory", return_value=0):
        with pytest.raises(comm.RankwiseError, match="no room for that; push the whole model"):
            llm.update_weights({UP: -weights[UP]}, partial=True)
        version = llm.update_weights(weights)
    with pytest.raises(comm.RankwiseError, match="no room for that; push the whole model"):
        llm.update_weights({UP: -weights[UP]}, partial=True)
    assert ask(llm) == before
    workers_of(llm)[0].kill()
    for _ in range(2):
        with pytest.raises(comm.RankwiseError, match=f"{version} was lost .* rank 0"):
            ask(llm)
    assert health(llm).status_code == 503
    assert f"{version} was lost" in health(llm).text
    llm.update_weights(weights)
    assert health(llm).status_code == 200
    assert ask(llm) == before


@heavy
def test_updates_leave_no_memory_threads_or_descriptors_behind(llm, folder):
    weights, processes = other_weights(folder, seed=13), [psutil.Process(), *workers_of(llm)]

    def use(rounds):
        for _ in range(rounds):
            llm.update_weights(weights)
            llm.update_weights({QUERY: weights[QUERY]}, partial=True)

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


@heavy
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"pipeline_parallel_size": 2}),
        ("llama", {"tensor_parallel_size": 3, "quantization": "q4_0"}),
        ("mixtral", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("qwen2_moe", {"pipeline_parallel_size": 2, "quantization": "q8_0"}),
    ],
)
def test_layouts_through_partial_and_whole_updates_and_restarts(family, options, tmp_path):
    original = tiny_checkpoint(family)
    folder = shutil.copytree(original, tmp_path / "model")
    quantization = options.get("quantization")
    weights, new = load_file(folder / "model.safetensors"), other_weights(folder, seed=1)

    def check(llm):
        expected = fresh_answer(saved(weights, original, tmp_path), quantization=quantization)
        assert ask(llm) == expected
        workers_of(llm)[-1].kill()
        assert ask(llm) == expected

    with LLM(folder, max_restarts=2, **COMMON, **options) as llm:
        for first in (0, 1):
            llm.update_weights(some := dict(sorted(new.items())[first::3]), partial=True)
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
def test_a_peft_model_replaces_the_adapter_that_is_the_model(folder):
    with LLM(tiny_adapter(folder, seed=1), dtype="float16") as llm:
        before = ask(llm)
        llm.update_weights(tiny_peft_model(folder, seed=2))
        assert ask(llm) == fresh_answer(tiny_adapter(folder, seed=2)) != before
        with pytest.raises(SetupError, match="needs a gradient"):
            llm.update_weights(tiny_peft_model(folder).requires_grad_(True))
        with pytest.raises(ValueError, match="leave out partial"):
            llm.update_weights(tiny_peft_model(folder), partial=True)
        with pytest.raises(SetupError, match="needs enable_lora"):
            llm.update_weights(tiny_peft_model(folder), adapter="policy")
        with pytest.raises(RequestError, match="enable_lora"):
            ask(llm, POLICY)
    with pytest.raises(comm.ClosedError):
        llm.update_weights(other_weights(folder, seed=1))


def update_in_a_trainer(folder, weights):
    """Each rank has an engine of its own."""
    from torch.distributed.fsdp import fully_shard

    with LLM(folder, **COMMON) as llm:
        llm.update_weights(fully_shard(peft := tiny_peft_model(folder, seed=1)), adapter="policy")
        with pytest.raises(ValueError, match=r"is sharded, .* give adapter=NAME"):
            llm.update_weights(peft)
        answers = [ask(llm, POLICY)]
        llm.update_weights(wrapped(weights[0], "fsdp"))
        answers.append(ask(llm))
        replicated = wrapped(weights[1], "ddp")
        if torch.distributed.get_rank() == 1:
            llm.update_weights(replicated)
        return [*answers, ask(llm)]


@heavy
def test_inside_training_workers(folder, tmp_path):
    weights = [other_weights(folder, seed) for seed in (1, 2)]
    with comm.WorkerGroup(2, launcher="mp") as group:
        join_ranks(group, tmp_path)
        answers = group.execute(update_in_a_trainer, folder, weights)
    adapted = fresh_answer(tiny_adapter(folder, seed=1))
    first, second = (fresh_answer(saved(each, folder, tmp_path)) for each in weights)
    assert answers == [[adapted, first, first], [adapted, first, second]]


@heavy
def test_the_weights_outlive_a_ray_node(folder, tmp_path):
    weights, new = other_weights(folder, seed=1), other_weights(folder, seed=2)
    expected = fresh_answer(saved(weights | {QUERY: new[QUERY]}, folder, tmp_path))
    with (
        ray_cluster({"num_cpus": 0}, {"num_cpus": 2}, {"num_cpus": 2}) as cluster,
        LLM(folder, pipeline_parallel_size=2, max_restarts=2, **COMMON) as llm,
    ):
        llm.update_weights(weights)
        llm.update_weights({QUERY: new[QUERY]}, partial=True)
        llm.update_weights(tiny_peft_model(folder), adapter="policy")
        assert ask(llm) == expected
        adapted, before = ask(llm, POLICY), workers_of(llm)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        eventually(lambda: llm._service.engine_client.stats.restarts)
        assert (ask(llm), ask(llm, POLICY)) == (expected, adapted)
        assert set(before).isdisjoint(workers_of(llm))
