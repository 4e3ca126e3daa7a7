"""A worker that took pushed weights computes what one that loaded them does."""

import pytest
import torch

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.failures.deadlines import Deadline
from rankwise.comm.runtime.platform.network import Place
from rankwise.comm.runtime.resharding.boxes import route, volume
from rankwise.comm.runtime.resharding.local_shards import local_shards
from rankwise.comm.runtime.resharding.protocol import Route, Routes, UpdateRequest
from rankwise.comm.runtime.resharding.transfer import sending
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._frontend.offers import push_of
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._models.model import read_model
from rankwise.serve._step import Chunk
from rankwise.serve._worker import intake
from rankwise.serve._worker.stage import Worker, WorkerContext
from testkit.models import FAMILIES, random_tokens, tiny_checkpoint
from testkit.processes import eventually
from testkit.pushes import other_weights, saved


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def lone_rank(folder, rank, eager):
    """One of four ranks, with no group: what it computes depends on its own slices alone."""
    model, _ = read_model(ModelSource(str(folder)), trust_remote_code=True)
    options = EngineOptions(tensor_parallel_size=4, dtype="bfloat16", enforce_eager=eager)
    plan, stage = make_plan(options, model), Worker()
    stage.begin(plan.settings, WorkerContext(plan.stages[0], rank, None, 0, 4), 2)
    for _ in range(model.spec.layers):
        stage.load_layer()
    stage.finish()
    return model, stage


def logits(stage):
    rows = stage._layers([Chunk(random_tokens(40), 0, [0, 1])], None)
    return stage._logits((), rows).clone()


@pytest.mark.parametrize(("rank", "eager"), [(0, False), (2, False), (1, True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_pushed_slices_equal_loaded_ones(family, rank, eager, tmp_path):
    folder, here = tiny_checkpoint(family), Place.here()
    model, stage = lone_rank(folder, rank, eager)
    before, weights = logits(stage), other_weights(folder, seed=1)

    held = local_shards(weights)
    push = push_of([UpdateRequest("job", 0, 1, 60, here, [h for h, _ in held])], Weights(model))
    ((parcels,),) = route(push.held, [stage.intake.wanted()], lambda *_: True)
    addresses = stage.intake.open({0: (here, parcels)}, 60)
    plan = Routes("bfloat16", [Route(0, "the worker", addresses[0], parcels)])
    with sending([(h.box, tensor) for h, tensor in held], plan, Deadline(60)):
        eventually(stage.intake.has_arrived)
    assert torch.equal(logits(stage), before)
    eventually(stage.intake.swap_some)
    stage.intake.close()

    _, fresh = lone_rank(saved(weights, folder, tmp_path), rank, eager)
    assert torch.equal(logits(stage), logits(fresh))
    assert not torch.equal(logits(stage), before)


def test_a_push_is_refused_if_a_rank_has_no_room_for_it_beside_the_old_weights(monkeypatch):
    _, stage = lone_rank(tiny_checkpoint("llama"), 0, eager=False)
    before, needed = logits(stage), 2 * sum(volume(part.box) for part in stage.intake.wanted())
    # The machine's four ranks all take the push at once.
    monkeypatch.setattr(intake, "free_memory", lambda: 4 * needed - 1)
    with pytest.raises(RankwiseError, match=f"needs {needed:,} bytes .* has {needed - 1:,}; free"):
        stage.intake.open({}, 60)
    assert logits(stage).equal(before)
    monkeypatch.setattr(intake, "free_memory", lambda: 4 * needed)
    assert stage.intake.open({}, 60) == {}
    stage.intake.close()
