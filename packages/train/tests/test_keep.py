"""`train.keep` on local workers that die at chosen points. The state is a known function of the
step, so a torn or misplaced piece shows."""

import itertools
import json
import os
import random
import signal
import tempfile
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rankwise import train
from rankwise.comm.runtime.tensors import copy_for_later, flat_bytes
from rankwise.train._worker.keep import capture, commit, group, plan
from rankwise.train._worker.keep.module_cache import ModuleCache
from rankwise.train.torch import TorchConfig, TorchTrainer
from testkit.training import first_time, load, rank, save

pytestmark = pytest.mark.usefixtures("shared_supervisor")
heavy = pytest.mark.heavy


class Counters:
    """Each tensor counts the steps. Two begin from the rank: one small, one too large for that."""

    def __init__(self):
        self.state = self.after(0)

    @staticmethod
    def after(steps):
        return {
            "first": torch.full((5000,), float(steps)),
            "second": torch.full((3, 2), steps, dtype=torch.int16),
            "small": torch.full((4,), 100.0 * rank() + steps),
            "large": torch.full((100_000,), 100.0 * rank() + steps),
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def check(self, steps):
        torch.testing.assert_close(self.state, self.after(steps), rtol=0, atol=0)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def note(folder, name, value):
    with (folder / f"{name}.notes").open("a") as file:
        file.write(json.dumps(value) + "\n")


def noted(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.notes").read_text().splitlines()]


def counting(folder, steps, at, reports_first=True):
    """Calls `at(place, step)` at each place in a step."""

    def work():
        random.seed(rank())
        at("start", None)
        state = train.keep(counters=(counters := Counters()))
        counters.check(state.step)
        if rank() == 0:
            note(folder, "began", state.step)
        for step in range(state.step, steps):
            at("before", step)
            for name, tensor in counters.state.items():
                tensor += 1
                if name == "first":
                    at("update", step)
                    dist.all_reduce(torch.ones(1)) if dist.is_initialized() else None
            random.random()
            if reports_first:
                train.report({"step": step})
            at("reported", step)
            state.commit()
            at("committed", step)
            if not reports_first:
                train.report({"step": step})
        counters.check(steps)
        return random.random()

    return work


def faults(folder, actions):
    """Runs each action once. They are given by place, step and rank."""

    def at(*where):
        key = (*where, rank())
        if key in actions and first_time(folder / f"fired {key}"):
            actions[key]()

    return at


def check_result(result, folder, steps, began, fired):
    draws = [random.Random(r) for r in range(len(result.return_values))]
    assert result.return_values == [[d.random() for _ in range(steps + 1)][-1] for d in draws]
    assert [metrics["step"] for metrics in result.metrics_history] == list(range(steps))
    assert len(list(folder.glob("fired*"))) == fired
    assert began is None or noted(folder, "began") == began
    assert result.checkpoint is None


def failing(count, backend=None, **options):
    return {
        "trainer": TorchTrainer,
        "given": {"torch_config": TorchConfig(backend)},
        "failure_config": train.FailureConfig(max_failures=count, **options),
    }


def raise_error():
    raise OSError("a bad batch")


@pytest.mark.parametrize("backend", ["rankwise", pytest.param("gloo", marks=heavy)])
def test_a_failure_costs_only_the_step_under_way(fit, tmp_path, backend):
    actions = {
        ("before", 1, 0): die,
        ("update", 2, 1): die,
        ("update", 3, 0): raise_error,
        ("reported", 4, 2): die,
        ("committed", 5, 0): die,
        ("committed", 7, 1): die,
    }
    work = counting(tmp_path, 8, faults(tmp_path, actions))
    result = fit(work, 3, **failing(6, backend, unwind_timeout_s=3))
    check_result(result, tmp_path, 8, [0, 1, 2, 3, 4, 6, 8], 6)


def test_a_report_after_the_commit_is_kept_too(fit, tmp_path):
    actions = {("committed", 1, 1): die, ("before", 3, 0): die}
    work = counting(tmp_path, 4, faults(tmp_path, actions), reports_first=False)
    check_result(fit(work, **failing(2)), tmp_path, 4, [0, 2, 3], 2)


def on_call(owner, name, number, action):
    """Runs the action just before the function's n-th call from now."""
    original, calls = getattr(owner, name), []

    def counted(*args, **options):
        calls.append(None)
        if len(calls) == number:
            setattr(owner, name, original)
            action()
        return original(*args, **options)

    return lambda: setattr(owner, name, counted)


def test_a_death_at_each_stage_of_a_commit_leaves_a_whole_one(fit, tmp_path):
    def at(place, step):
        stages = [
            *((group.KeepGroup, "gather", number) for number in (1, 2, 3)),
            *((group.KeepGroup, "exchange", number) for number in (1, 3)),
            *((commit, "copy_for_later", number) for number in (1, 3)),
            (group.KeepGroup, "barrier", 1),
        ]
        actions = {("reported", i + 1, i % 3): on_call(*s, die) for i, s in enumerate(stages)}
        faults(tmp_path, actions)(place, step)

    check_result(fit(counting(tmp_path, 10, at), 3, **failing(8)), tmp_path, 10, None, 8)
    began = noted(tmp_path, "began")
    assert len(began) == 9
    assert all(step in (failed, failed + 1) for failed, step in enumerate(began))


def test_a_survivor_that_was_interrupted_in_its_copy_hands_nothing_on(fit, tmp_path):
    def at(place, step):
        # Between two of the shared tensors. The first call is for this rank's large one.
        actions = {("reported", 2, 0): on_call(commit, "copy_for_later", 4, raise_error)}
        faults(tmp_path, actions)(place, step)

    check_result(fit(counting(tmp_path, 4, at), **failing(1)), tmp_path, 4, None, 1)
    assert noted(tmp_path, "began") in ([0, 2], [0, 3])


def test_deaths_during_the_recovery_lose_nothing_more(fit, tmp_path):
    """Each new rank 1 dies further into `keep` than the one before."""

    def at(place, step):
        faults(tmp_path, {("before", 2, 1): die})(place, step)
        stages = [
            (group, "join", 1),
            *((group.KeepGroup, "gather", number) for number in (2, 3, 5)),
            *((group.KeepGroup, "exchange", number) for number in (1, 5)),
        ]
        if place == "start" and rank() == 1 and list(tmp_path.glob("fired*")):
            waiting = (s for i, s in enumerate(stages) if first_time(tmp_path / f"fired {i}"))
            if stage := next(waiting, None):
                on_call(*stage, die)()

    check_result(fit(counting(tmp_path, 4, at), **failing(7)), tmp_path, 4, [0, 2], 7)


class DiesOnce(train.Backend):
    def on_start(self, worker_group, config):
        if list(config.folder.glob("fired*")) and first_time(config.folder / "fired in a start"):
            worker_group.workers[0].execute_async(time.sleep, 600)  # as if it waited for rank 1
            worker_group.workers[1].execute(die)


def test_a_survivor_that_is_stuck_in_the_backends_start_hands_its_copy_on(fit, tmp_path):
    class Config(train.BackendConfig):
        backend_cls, folder = DiesOnce, tmp_path

    work = counting(tmp_path, 4, faults(tmp_path, {("before", 2, 1): die}))
    failures = train.FailureConfig(max_failures=2)
    result = fit(work, given={"backend_config": Config()}, failure_config=failures)
    check_result(result, tmp_path, 4, [0, 2], 2)


@pytest.mark.parametrize("options", [{"warm_restart": False}, {"unwind_timeout_s": 0.2}])
def test_survivors_that_are_replaced_hand_their_copies_on(fit, tmp_path, options):
    def die_once_it_sleeps():
        while not (tmp_path / "fired ('before', 2, 0)").exists():
            time.sleep(0.01)
        die()

    actions = {("before", 2, 0): lambda: time.sleep(600), ("before", 2, 1): die_once_it_sleeps}
    work = counting(tmp_path, 4, faults(tmp_path, actions))
    check_result(fit(work, **failing(1, **options)), tmp_path, 4, [0, 2], 2)


def test_a_commit_that_ends_after_the_failure_does_not_undo_the_hand_over(fit, tmp_path):
    """The new rank 1 dies in the commit that ends `keep`, while rank 0 is still copying."""

    def at(place, step):
        faults(tmp_path, {("before", 2, 1): die})(place, step)
        if place == "start" and list(tmp_path.glob("fired*")):
            slow = on_call(commit, "copy_for_later", 3, lambda: time.sleep(1))
            dying = on_call(group.KeepGroup, "barrier", 2, die)
            faults(tmp_path, {("restore", 0): slow, ("restore", 1): dying})("restore")

    result = fit(counting(tmp_path, 4, at), **failing(2, warm_restart=False))
    check_result(result, tmp_path, 4, None, 3)
    assert set(noted(tmp_path, "began")[1:]) == {2}


@pytest.mark.parametrize(("saved_steps", "published"), [({0, 1}, 1), ({1}, None)])
def test_a_checkpoint_after_the_commit_outlives_a_rank_that_saves_nothing(
    fit, tmp_path, saved_steps, published
):
    def work():
        state = train.keep(counters=(counters := Counters()))
        for step in range(state.step, 2):
            counters.state["first"] += 1
            state.commit()
            faults(tmp_path, {(1, 1): die})(step)
            save({"step": step}, {"step": step} if rank() == 0 and step in saved_steps else {})

    assert load(fit(work, **failing(1)).checkpoint, "step") == published


def test_a_sole_worker_goes_on_after_an_error_and_starts_again_after_a_death(fit, tmp_path, caplog):
    actions = {("update", 1, 0): raise_error, ("before", 2, 0): die}
    work = counting(tmp_path, 3, faults(tmp_path, actions))
    check_result(fit(work, 1, **failing(2)), tmp_path, 3, [0, 1, 0], 2)
    assert caplog.text.count("no whole copy of the kept state is left") == 1
    assert "falls back to the start" in caplog.text


@pytest.mark.parametrize(
    ("loads", "saves_first"),
    [
        ("before", True),
        ("after", False),
        *(pytest.param(*p, marks=heavy) for p in [("before", False), ("after", True)]),
    ],
)
def test_with_no_whole_copy_the_run_falls_back_to_its_checkpoint(
    fit, tmp_path, caplog, loads, saves_first
):
    """One death needs no checkpoint, and then both ranks die."""
    at = faults(tmp_path, {("before", 3, 0): die, ("before", 5, 0): die, ("before", 5, 1): die})

    def work():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        if loads == "before" and (checkpoint := train.get_checkpoint()):
            model.load_state_dict(torch.load(f"{checkpoint.path}/state.pt")["objects"]["model"])
        state = train.keep(model=model)
        if loads == "after" and (checkpoint := train.get_checkpoint()):
            state.load_state_dict(torch.load(f"{checkpoint.path}/state.pt"))
        note(tmp_path, f"began {rank()}", [state.step, model.weight.item()])
        for step in range(state.step, 6):
            train.get_all_reported_checkpoints()
            dist.barrier()
            at("before", step)
            model.weight.data += 1
            if not saves_first:
                state.commit()
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state.state_dict(), f"{folder}/state.pt")
                saved = train.Checkpoint(folder) if (step, rank()) == (1, 0) else None
                train.report({"step": step}, saved)
            if saves_first:
                state.commit()
        return model.weight.item()

    result = fit(work, **failing(3))
    assert noted(tmp_path, "began 1") == [[0, 0], [3, 3], [2, 2]]
    assert result.return_values == [6, 6]
    assert [metrics["step"] for metrics in result.metrics_history] == list(range(6))
    assert caplog.text.count("so the run falls back to its last checkpoint") == 1


def test_a_checkpoint_that_was_not_loaded_adds_no_steps(fit, capfd):
    def work():
        state = train.keep(model=(model := nn.Linear(1, 1)))
        first = state.step
        model.weight.data += 1
        state.commit()
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            train.report({}, train.Checkpoint(folder))
        return first

    assert [fit(work, 1).return_value for _ in range(2)] == [0, 0]
    assert "".join(capfd.readouterr()).count("state.step began at 0") == 1


WRITES = {
    "in place": (lambda weight: weight.detach()[0, 1].add_(1), [0, 3]),
    "all of .data": (lambda weight: weight.data.add_(1), [0, 3]),
    "a new .data": (lambda weight: setattr(weight, "data", weight + 1), [0, 3]),
    "a little of .data": (lambda weight: weight.data[0, 1].add_(1), [0, 0]),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_frozen_parameter_that_changes_is_never_handed_on_stale(fit, tmp_path, caplog, how):
    write, began = WRITES[how]
    at = faults(tmp_path, {("before", 3, 0): die})

    def new_model():
        torch.manual_seed(0)
        return nn.Linear(100, 100).requires_grad_(False)

    def work():
        state = train.keep(model=(model := new_model()))
        note(tmp_path, f"began {rank()}", state.step)
        for step in range(state.step, 4):
            at("before", step)
            if step == 2:
                write(model.weight)
            state.commit()
        return model.weight.detach()

    result = fit(work, **failing(1))
    write(expected := new_model().weight)
    assert all(each.equal(expected) for each in result.return_values)
    assert noted(tmp_path, "began 1") == began
    assert ("was written through .data" in caplog.text) == (began == [0, 0])


def test_a_large_tensor_that_differs_in_one_element_is_each_ranks_own(fit, tmp_path):
    def work():
        model = nn.Module()
        model.register_buffer("seen", torch.zeros(100_000))
        state = train.keep(model=model)
        if state.step == 0:
            model.seen[12_346 + 2 * rank()] = 1
            state.commit()
            faults(tmp_path, {("after", 1): die})("after")
        dist.barrier()
        return model.seen.argmax().item()

    assert fit(work, **failing(1)).return_values == [12_346, 12_348]


def test_a_commit_in_inference_mode_is_like_any_other(fit):
    def work():
        state = train.keep(counters=Counters())
        for mode in (True, True, False, False):
            with torch.inference_mode(mode):
                state.commit()
        return state.step

    assert fit(work).return_values == [4, 4]


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.bias.item()


CHANGES = {
    "in place": lambda m: m[0].weight.data.add_(1),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight + 1),
    "transposed": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T),
    "new parameter": lambda m: setattr(m[0], "bias", nn.Parameter(m[0].bias + 1)),
    "new buffer": lambda m: m.register_buffer("count", getattr(m, "count", 0) + torch.ones(1)),
    "new layer": lambda m: m.append(nn.Linear(2, 2)),
    "other dtype": lambda m: m.double(),
    "hook": lambda m: m.register_state_dict_post_hook(
        lambda _, state, *rest: state.update(sum=m[0].weight.sum())
    ),
    "extra state": lambda m: m.append(WithExtraState(1, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_modules_cached_capture_follows_every_change(change):
    def contents(state):
        return {key: flat_bytes(each).tolist() for key, each in state.tensors.items()}

    cache = ModuleCache({"it": (model := nn.Sequential(nn.Linear(2, 2)))})
    first = cache.capture().tensors["it", capture.SKELETON]
    assert cache.capture().tensors["it", capture.SKELETON] is first
    for _ in range(2):
        CHANGES[change](model)
        for _ in range(2):
            assert contents(cache.capture()) == contents(capture.capture({"it": model}))
            for parameter in model.parameters():
                parameter.data += 1


def test_tied_weights_are_copied_once():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    assert capture.capture({"it": model}).tensors.keys() == {("it", capture.SKELETON), ("it", 0)}


def test_misuse_is_named(fit):
    def work():
        errors = []

        def attempt(call):
            with pytest.raises(Exception, match=r".") as caught:
                call()
            errors.append(f"{caught.value} {getattr(caught.value, '__notes__', '')}")

        attempt(train.keep)
        attempt(lambda: train.keep(steps=3))
        state = train.keep(counters=(counters := Counters()))
        attempt(lambda: train.keep(counters=counters))
        counters.state["file"] = (each for each in ())
        attempt(state.commit)
        del counters.state["file"]
        state.step = rank()
        attempt(state.commit)
        return errors

    expected = ["name what to keep", "steps can't be kept", "call it once", "of counters", "alike"]
    for errors in fit(work).return_values:
        assert [text in error for text, error in zip(expected, errors, strict=True)] == [True] * 5
    with pytest.raises(RuntimeError, match="inside a training function"):
        train.keep(model=nn.Linear(1, 1))


@pytest.mark.parametrize("leaves_before", ["keep", "commit"])
def test_a_rank_that_leaves_early_is_named(fit, leaves_before):
    def work():
        if (rank(), leaves_before) != (1, "keep"):
            state = train.keep(counters=Counters())
            if rank() == 0:
                state.commit()

    with pytest.raises(train.TrainingFailedError, match="rank 1"):
        fit(work)


def test_any_state_comes_back_as_it_was():
    grid = torch.arange(12.0).view(3, 4)
    state = {
        "tensors": [grid.T, grid[1], torch.tensor(True), torch.empty(0, 2), grid.bfloat16()],
        "complex": torch.tensor([1 + 2j]).conj(),
        "sparse": grid.to_sparse(),
        "parameter": nn.Parameter(grid.clone()),
        "array": numpy.arange(3),
    }
    holder = type("Holder", (), {"state_dict": lambda _: (state, {1: {"text"}}, grid, grid)})()
    tensors = capture.capture({"it": holder}).tensors
    skeleton = capture.Skeleton(tensors["it", capture.SKELETON])

    def tensor_at(number):
        spec, stored = skeleton.specs[number], flat_bytes(tensors["it", number])
        return capture.filled(capture.empty_tensor(spec, "cpu", []), spec, stored)

    back, plain, one, same = skeleton.fill(tensor_at)
    torch.testing.assert_close(back, state, rtol=0, atol=0)
    assert (type(back["parameter"]), plain, one is same) == (nn.Parameter, {1: {"text"}}, True)


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=12))
def test_a_backup_is_on_another_node_and_the_load_is_even(nodes):
    backups = plan.backup_ranks(nodes)
    assert all(backup != rank for rank, backup in enumerate(backups))
    largest = max(map(nodes.count, nodes))
    if others := len(nodes) - largest:
        assert all(nodes[backup] != node for node, backup in zip(nodes, backups, strict=True))
    assert max(map(backups.count, backups)) == (-(-largest // others) if others else 1)


def test_the_newest_commit_whose_shards_all_survive_is_chosen():
    old, new = (plan.CommitInfo(plan.CommitId(n, "a"), n, n, frozenset({0, 1})) for n in (1, 2))
    ahead = plan.Inventory(new, frozenset({(new.id, 0), (old.id, 0)}))
    behind = plan.Inventory(old, frozenset({(old.id, 1)}))
    assert plan.newest_whole([ahead]) is None
    assert plan.newest_whole([ahead, behind]) == old
    assert plan.newest_whole([ahead, behind, plan.Inventory(None, frozenset({(new.id, 1)}))]) == new


@pytest.mark.parametrize("threads", [1, 2])
def test_a_copy_has_every_byte_at_any_size_and_alignment(threads):
    source, before = torch.randint(1, 256, (400,), dtype=torch.uint8), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for start, size in itertools.product((0, 3, 64), (0, 1, 63, 64, 65, 200)):
            target = torch.zeros(400, dtype=torch.uint8)
            copy_for_later(target[start:][:size], source[5:][:size])
            assert target[start:][:size].equal(source[5:][:size])
            assert target.count_nonzero() == size
    finally:
        torch.set_num_threads(before)
