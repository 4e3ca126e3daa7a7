"""A worker that took pushed weights computes what one that loaded them does."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rankwise.comm import RankwiseError, SetupError
from rankwise.comm.runtime.failures.deadlines import Deadline
from rankwise.comm.runtime.platform.network import Place
from rankwise.comm.runtime.resharding.boxes import route, volume
from rankwise.comm.runtime.resharding.local_shards import held_shards
from rankwise.comm.runtime.resharding.protocol import Route, Routes, UpdateRequest
from rankwise.comm.runtime.resharding.transfer import sending
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._step import Chunk
from rankwise.serve._weight_update import receiver
from rankwise.serve._weight_update.backup import plan_backup
from rankwise.serve._weight_update.validation import validate_update
from rankwise.serve._worker.worker import Worker, WorkerContext
from testkit.layouts import checked_model
from testkit.models import (
    FAMILIES,
    MIXTURES,
    MORE_DENSE,
    random_tokens,
    reference_model,
    tiny_checkpoint,
)
from testkit.processes import eventually
from testkit.pushes import other_weights, saved
from testkit.quantized import DATA, MIXED

heavy = pytest.mark.heavy


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def lone_rank(folder, rank, eager, **options):
    """One of four ranks, with no group: what it computes depends on its own slices alone."""
    model, _ = read_model(ModelSource(str(folder)), trust_remote_code=True)
    options = EngineOptions(
        tensor_parallel_size=4, dtype="bfloat16", enforce_eager=eager, **options
    )
    plan, worker = make_plan(options, model), Worker()
    worker.begin(plan.settings, WorkerContext(plan.stages[0], rank, None, 0, 4), 2)
    for _ in range(model.spec.layers):
        worker.load_layer()
    worker.finish()
    return model, worker


def logits(worker):
    rows = worker._layers([Chunk(random_tokens(40), 0, [0, 1])], None)
    return worker._logits((), rows).clone()


def push_to(worker, model, weights, partial=False):
    here, before, taker = Place.here(), logits(worker), worker.weight_receiver
    held = held_shards(weights)
    request = UpdateRequest("job", 0, 1, 60, here, [h for h, _ in held], partial)
    push = validate_update([request], Weights(model, is_dummy=True))
    names = {part.name for part in push.held[0]}
    ((chunks,),) = route(push.held, [taker.wanted(names).parts], lambda *_: True)
    addresses = taker.open({0: (here, chunks)}, [], None, here, 60)
    plan = Routes("bfloat16", [Route(0, "the worker", addresses[0], chunks)])
    with sending([(h.box, tensor) for h, tensor in held], plan, Deadline(60)):
        eventually(taker.has_arrived)
    assert torch.equal(logits(worker), before)
    eventually(taker.swap_some)
    taker.close()


@pytest.mark.parametrize(
    ("rank", "eager", "quantization"),
    [(0, False, None), (2, False, None), (1, True, None), (2, False, "q4_0")],
)
@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(x, marks=heavy) for x in (*MORE_DENSE, *MIXTURES))]
)
def test_pushed_slices_equal_loaded_ones(family, rank, eager, quantization, tmp_path):
    folder = tiny_checkpoint(family)
    model, worker = lone_rank(folder, rank, eager, quantization=quantization)
    before, weights = logits(worker), other_weights(folder, seed=1)
    push_to(worker, model, weights)
    _, fresh = lone_rank(saved(weights, folder, tmp_path), rank, eager, quantization=quantization)
    assert torch.equal(logits(worker), logits(fresh))
    assert not torch.equal(logits(worker), before)


@pytest.mark.parametrize(
    ("family", "deals", "quantization"),
    [
        ("mixtral", False, "q8_0"),
        ("qwen2_moe", True, None),
        *(pytest.param(x, False, None, marks=heavy) for x in (*MIXTURES, "gemma3")),
    ],
)
def test_a_live_model_is_pushed_under_its_own_names(family, deals, quantization, tmp_path):
    """transformers fuses experts, and renames a multimodal model's parts, as it loads them."""
    folder = tiny_checkpoint(family)
    options = {"enable_expert_parallel": deals, "quantization": quantization}
    model, worker = lone_rank(folder, 3, False, **options)
    changed = saved(other_weights(folder, seed=1), folder, tmp_path)
    live = reference_model(changed).state_dict()
    assert live.keys() - other_weights(folder, seed=1).keys() - {"lm_head.weight"}
    push_to(worker, model, live)
    assert torch.equal(logits(worker), logits(lone_rank(changed, 3, False, **options)[1]))


@pytest.mark.parametrize(("model", "named"), [(MIXED, "GGUF"), (DATA / "awq", "awq")])
def test_a_push_to_a_quantised_checkpoint_is_refused_with_the_remedy(model, named):
    held = [shard for shard, _ in held_shards(other_weights(tiny_checkpoint("llama"), 1))]
    request = UpdateRequest("job", 0, 1, 60, Place.here(), held)
    with pytest.raises(SetupError, match=f"checkpoint is {named}, .* with --quantization q8_0"):
        validate_update([request], Weights(checked_model(model)))


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("qwen2", "q4_0"),
        ("mixtral", None),
        *(pytest.param(x, "q8_0", marks=heavy) for x in (*FAMILIES, *MORE_DENSE, *MIXTURES)),
    ],
)
def test_a_partial_push_takes_the_rest_from_the_checkpoint(family, quantization, tmp_path):
    """Every third tensor, which splits fused matrices, weights from biases, and experts."""
    folder = tiny_checkpoint(family)
    model, worker = lone_rank(folder, 1, False, quantization=quantization)
    before, some = logits(worker), dict(sorted(other_weights(folder, seed=1).items())[1::3])
    push_to(worker, model, some, partial=True)
    changed = saved(load_file(folder / "model.safetensors") | some, folder, tmp_path)
    _, fresh = lone_rank(changed, 1, False, quantization=quantization)
    assert torch.equal(logits(worker), logits(fresh))
    assert not torch.equal(logits(worker), before)


def test_a_partial_push_fails_before_the_swap_if_the_checkpoint_has_changed(tmp_path):
    original = tiny_checkpoint("llama")
    folder = saved(other_weights(original, seed=1), original, tmp_path)
    model, worker = lone_rank(folder, 0, eager=False)
    before, weights = logits(worker), other_weights(folder, seed=2)
    save_file(weights, folder / "model.safetensors")
    query = "model.layers.0.self_attn.q_proj.weight"
    with pytest.raises(RankwiseError, match="has changed or is gone; push the whole model"):
        push_to(worker, model, {query: weights[query]}, partial=True)
    worker.weight_receiver.close()
    assert logits(worker).equal(before)


def test_a_push_is_refused_if_a_rank_has_no_room_for_it_beside_the_old_weights(monkeypatch):
    folder = tiny_checkpoint("llama")
    model, worker = lone_rank(folder, 0, eager=False)
    taker, names = worker.weight_receiver, other_weights(folder, seed=1)
    parts = taker.wanted(set(map(model.family.short_name, names))).parts
    before, needed = logits(worker), 2 * sum(volume(part.box) for part in parts)
    # The machine's four ranks all take the push at once.
    monkeypatch.setattr(receiver, "free_memory", lambda: 4 * needed - 1)
    with pytest.raises(RankwiseError, match=f"needs {needed:,} bytes .* has {needed - 1:,}; free"):
        taker.open({}, [], None, Place.here(), 60)
    assert logits(worker).equal(before)
    monkeypatch.setattr(receiver, "free_memory", lambda: 4 * needed)
    assert taker.open({}, [], None, Place.here(), 60) == {}
    taker.close()


@pytest.mark.parametrize(
    ("spare", "old", "drops_old", "keeps_new"),
    [
        (10, 10, False, True),
        (9, 10, True, True),
        (9, 0, False, False),
        (5, 3, False, False),  # the old one guards the old version until the swap
        (-3, 10, True, False),  # the workers need its room
        (-11, 10, False, False),  # they will refuse the push anyway
    ],
)
def test_a_backup_gives_way_to_a_push(spare, old, drops_old, keeps_new):
    assert plan_backup(spare, old, new=10) == (drops_old, keeps_new)
