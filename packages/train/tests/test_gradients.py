"""`accumulate_gradients` gives the right gradients, with the same bits on any number of ranks."""

import collections
import copy
import dataclasses
import math
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from rankwise import comm
from rankwise.train._gradients import agreement, tree
from rankwise.train.torch import accumulate_gradients
from testkit.gradients import MODELS, bits, bits_of_state, in_new_group, loss_on, warnings_logged


@pytest.fixture(scope="module")
def workers():
    with comm.WorkerGroup(8) as group:
        yield group.workers


@pytest.fixture(autouse=True)
def _threads_as_they_were():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def grads(model):
    return {name: bits(parameter.grad) for name, parameter in model.named_parameters()}


def assert_same_on(workers, function, sizes=(2, 3), **options):
    """As in a process with no group. Returns the result."""
    expected = function()
    for size in sizes:
        assert in_new_group(workers[:size], function, **options) == [expected] * size
    return expected


def rows(count, *shape):
    return list(torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)))


def made(make):
    torch.manual_seed(0)
    return make()


@given(st.integers(1, 300), st.integers(1, 40))
def test_the_ranks_subtrees_always_make_up_one_tree(count, ranks):
    def pair(left, right):
        return left, right

    shares, by_rank = tree.shares(range(count), ranks), tree.subtrees_by_rank(count, ranks)
    assert [index for share in shares for index in share] == list(range(count))
    assert max(map(len, shares)) == math.ceil(count / ranks)
    assert shares[0]
    for share, nodes in zip(shares, by_rank, strict=True):
        assert [index for node in nodes for index in node] == list(share)
        assert len(nodes) <= (1 if ranks.bit_count() == 1 else 2 * len(share).bit_length())
    leaves = {range(index, index + 1): index for index in range(count)}
    sums = {node: tree.fold(node, leaves, pair) for nodes in by_rank for node in nodes}
    assert tree.fold(range(count), sums, pair) == tree.fold(range(count), leaves, pair)


def trained(name, counts=(13, 8, 3, 1)):
    model, losses = made(MODELS[name]), []
    for step, count in enumerate(counts):
        model.zero_grad()
        batches = [[step + index, 2 * index + 20, 69] for index in range(count)]
        losses.append(accumulate_gradients(model, lambda x: loss_on(model, x), batches, seed=step))
        length = torch.cat([each.grad.flatten() for each in model.parameters()]).square().sum()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad / length.sqrt()
    return bits_of_state(model), [loss.item() for loss in losses]


@pytest.mark.parametrize("name", MODELS)
def test_training_ends_with_the_same_bits_on_any_number_of_ranks(workers, name):
    state, losses = assert_same_on(workers, lambda: trained(name), (1, 2, 3, 4, 8))
    assert not set(state.values()) & set(bits_of_state(made(MODELS[name])).values())
    assert all(map(math.isfinite, losses))


@pytest.mark.parametrize(
    ("backend", "nodes"), [("gloo", "aaa"), ("rankwise", "abc"), ("rankwise", "aabbc")]
)
def test_the_backend_and_the_hosts_make_no_difference(workers, backend, nodes):
    assert_same_on(workers, lambda: trained("mlp"), [len(nodes)], backend=backend, nodes=nodes)


def test_a_model_of_several_buckets_gets_the_sum_of_a_written_out_tree(workers):
    data = rows(7, 2, 1201)

    def new_model():
        return made(lambda: nn.Sequential(nn.Linear(1201, 1103), nn.Tanh(), nn.Linear(1103, 1)))

    def run():
        model = new_model()
        loss = accumulate_gradients(model, lambda x: model(x).square().mean(), data, seed=0)
        return list(grads(model).values()), loss.item()

    found, loss = assert_same_on(workers, run)
    model = new_model()
    losses = [model(x.clone()).square().mean() for x in data]
    each = [torch.autograd.grad(one / 7, list(model.parameters())) for one in losses]
    sums = [((a + b) + (c + d)) + ((e + f) + g) for a, b, c, d, e, f, g in zip(*each, strict=True)]
    assert found == [bits(total) for total in sums]

    (whole := model(torch.cat(data)).square().mean()).backward()
    torch.testing.assert_close(sums, [parameter.grad for parameter in model.parameters()])
    assert loss == pytest.approx(whole.item())


class Awkward(nn.Module):
    """Each kind of parameter, and which microbatches use it."""

    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(5, 5), nn.Linear(5, 5)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.sparse, self.shared = (nn.Embedding(9, 5, sparse=True) for _ in range(2))
        self.head = nn.Linear(5, 9)
        self.head.weight = self.shared.weight
        self.conv = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.by_dtype = nn.ParameterList(
            torch.randn(7, dtype=dtype)
            for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.complex64)
        )
        self.by_dtype.append(torch.randn(3).bfloat16())
        self.by_dtype[-1].grad_dtype = torch.float32
        for name in ("unused", "rare", "negative_zero", "left", "right"):
            setattr(self, name, nn.Parameter(torch.randn(4)))
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0, 3))
        self.table = nn.Parameter(torch.randn(9, 5))

    def forward(self, index):
        if index == 2:
            return torch.tensor(1.5)
        noise = torch.Generator().manual_seed(index)
        ids = torch.randint(9, (6,), generator=noise)
        x = self.sparse(ids) + self.shared(ids)
        x = x + nn.functional.embedding(ids, self.table, sparse=index % 2 == 0)
        x = self.tied(self.frozen(self.first(x))).tanh()
        loss = (self.head(x) if index % 3 else x).square().mean() * self.scalar + self.empty.sum()
        loss = loss + self.conv(torch.randn(1, 3, 3, 3, generator=noise)).square().mean()
        loss = loss + sum((each * (index + 0.3)).abs().sum().float() for each in self.by_dtype)
        loss = loss + (self.left.view(2, 2) + self.right.view(2, 2)).mul(index).sin().sum()
        if index == 4:
            loss = loss + self.rare.square().sum() + (self.negative_zero * -0.0).sum()
        return loss


def test_awkward_parameters_get_what_plain_accumulation_gives(workers):
    def run():
        model = made(Awkward)
        accumulate_gradients(model, model, range(7), seed=0)
        once = copy.deepcopy({name: each.grad for name, each in model.named_parameters()})
        accumulate_gradients(model, model, range(7), seed=0)
        return model, once

    def run_for_bits():
        model, once = run()
        strides = [each.stride() for each in once.values() if each is not None]
        return grads(model), {name: bits(each) for name, each in once.items()}, strides

    assert_same_on(workers, run_for_bits, (2, 3, 8))
    (model, once), plain = run(), made(Awkward)
    (sum(plain(index) for index in range(7)) / 7).backward()
    for name, parameter in plain.named_parameters():
        expected, twice = parameter.grad, model.get_parameter(name).grad
        if expected is None:
            assert (once[name], twice) == (None, None)
            continue
        assert once[name].layout == twice.layout == expected.layout
        loose = {"rtol": 0.02, "atol": 0} if parameter.itemsize == 2 else {}
        torch.testing.assert_close(once[name].to_dense(), expected.to_dense(), **loose)
        assert torch.equal(twice.to_dense(), 2 * once[name].to_dense())
    assert once["unused"] is once["frozen.weight"] is None
    assert once["negative_zero"].signbit().all()
    assert once["conv.weight"].stride() == plain.conv.weight.stride()


def test_where_the_inputs_and_weights_lie_in_memory_makes_no_difference():
    def run(offset):
        def moved(tensor):
            memory = torch.empty(tensor.numel() + offset).numpy()[offset:]
            return torch.from_numpy(memory).view(tensor.shape).copy_(tensor)

        model = made(lambda: nn.Sequential(nn.Linear(100, 20), nn.Linear(20, 1)))
        model.load_state_dict({k: moved(v) for k, v in model.state_dict().items()}, assign=True)
        batches = [{"x": moved(x), "name": "a"} for x in rows(3, 64, 100)]
        accumulate_gradients(model, lambda each: model(each["x"]).square().sum(), batches, seed=0)
        return grads(model)

    assert run(0) == run(1) == run(4)


def test_gradients_that_the_caller_keeps_are_not_overwritten():
    model, kept = nn.Linear(1, 1, bias=False), []
    for step in range(4):
        model.zero_grad()
        accumulate_gradients(model, model, [torch.tensor([float(step)])] * 8, seed=step)
        kept.append(model.weight.grad[0].numpy() if step % 2 else model.weight.grad)
    assert [each.item() for each in kept] == [0, 1, 2, 3]
    address, kept = model.weight.grad.data_ptr(), None
    model.zero_grad()
    accumulate_gradients(model, model, torch.ones(8, 1), seed=0)
    assert model.weight.grad.data_ptr() == address


def test_parameters_may_be_frozen_thawed_and_cast_between_steps(workers):
    def run():
        model, found = made(lambda: nn.Linear(3, 2)), []
        for is_trained, dtype in [(False, torch.float), (True, torch.float), (True, torch.double)]:
            model.to(dtype).bias.requires_grad_(is_trained)
            model.zero_grad()
            data = [row.to(dtype) for row in rows(9, 3)]
            loss = accumulate_gradients(model, lambda x: model(x).sum(), data, seed=0)
            found.append((model.bias.grad is not None, model.weight.grad.dtype, loss.dtype))
            assert found[-1] == (is_trained, dtype, dtype)
        return found, grads(model)

    assert_same_on(workers, run)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.norm = nn.BatchNorm1d(3)
        for name, value in [("average", 1.0), ("hidden", 0.0), ("least", math.inf), ("fixed", 0.1)]:
            self.register_buffer(name, torch.full((3,), value))
        self.register_buffer("first_seen", None)

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean(0)
        self.hidden.data.add_(x[0])
        self.least.copy_(torch.minimum(self.least, x.amin(0)))
        if self.first_seen is None:
            self.first_seen = x[0].clone()
        return (
            (self.linear(self.norm(x)) * (self.average + self.hidden + self.fixed)).square().sum()
        )


def test_buffers_get_the_mean_of_what_each_microbatch_makes_of_the_steps_values(workers):
    def run(steps):
        model = made(Stateful)
        for step in range(steps):
            accumulate_gradients(model, model, rows(5, 4, 3), seed=step)
        return model

    assert_same_on(workers, lambda: (bits_of_state(model := run(3)), grads(model)), (2, 3, 8))
    alone = [made(Stateful) for _ in range(5)]
    for model, x in zip(alone, rows(5, 4, 3), strict=True):
        model(x)
    found = run(1).state_dict()
    assert found.pop("norm.num_batches_tracked") == 1
    for name, value in found.items():
        expected = torch.stack([model.state_dict()[name] for model in alone]).mean(0)
        torch.testing.assert_close(value, expected)
    assert torch.equal(found["fixed"], torch.full((3,), 0.1))


def draws():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


def test_a_rank_loads_only_its_own_microbatches_each_with_its_own_random_numbers(workers):
    def run(seed=5):
        model, loaded, used = made(lambda: nn.Linear(1, 1)), {}, {}

        class Lazy:
            def __len__(self):
                return 7

            def __getitem__(self, index):
                assert index not in loaded
                loaded[index] = draws()
                return index

        def loss_fn(index):
            used[index] = draws()
            return model(torch.ones(1))

        def start():
            for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
                set_seed(own_rank())
            numpy.random.randn(), random.gauss()  # each keeps a second value for its next call

        start()
        accumulate_gradients(model, loss_fn, Lazy(), seed=seed)
        after = draws(), numpy.random.randn(), random.gauss()
        start()
        assert after == (draws(), numpy.random.randn(), random.gauss())
        return [(index, loaded[index] + used[index]) for index in loaded]

    expected = run()
    assert [each for found in in_new_group(workers[:3], run) for each in found] == expected
    numbers = [each for seed in (5, 6, -5, 2**70) for _, drawn in run(seed) for each in drawn]
    assert len(set(numbers)) == 4 * 7 * 6


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_autocast(workers, where):
    def run(is_cast=True):
        model = made(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)))

        def loss_fn(x):
            with torch.autocast("cpu", enabled=is_cast):
                return model(x).float().square().mean()

        with torch.autocast("cpu", enabled=where == "outside"):
            for step in range(3):
                model.zero_grad()
                accumulate_gradients(model, loss_fn, rows(5, 4, 8), seed=step)
                model[0].weight.data -= model[0].weight.grad
        return grads(model)

    assert assert_same_on(workers, run) != run(is_cast=False)


@pytest.mark.heavy
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_of_a_layer_that_is_used_twice(workers, reentrant):
    def run(wrap=lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)):
        layer = made(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh()))

        def loss_fn(x):
            return wrap(layer, wrap(layer, x.clone().requires_grad_())).sum()

        accumulate_gradients(layer, loss_fn, rows(6, 4, 8), seed=0)
        return grads(layer)

    assert assert_same_on(workers, run) == run(lambda layer, x: layer(x))


def test_memory_grows_with_the_logarithm_of_the_number_of_microbatches():
    def peak(count):
        model = nn.Linear(256, 256, bias=False)
        with torch.profiler.profile(profile_memory=True) as profile:
            accumulate_gradients(model, lambda x: model(x).sum(), [torch.ones(256)] * count, seed=0)
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return round(numpy.cumsum([size for _, size in changes]).max() / model.weight.nbytes)

    assert [peak(count) for count in (2, 8, 128)] == [2, 4, 8]


@pytest.mark.heavy
def test_a_rank_sends_as_few_bytes_among_eight_as_a_ring_would(workers):
    def run():
        model, sent = made(lambda: nn.Linear(512, 512, bias=False)), []
        with torch.profiler.profile(record_shapes=True) as profile:
            accumulate_gradients(model, lambda x: model(x).sum(), rows(24, 512), seed=0)
        for event in profile.events():
            if event.name == "rankwise:all_gather":
                sent.append(event.input_shapes[0][0] * dist.get_world_size())
            elif event.name.startswith("rankwise:"):
                sent.append(event.input_shapes[0][0])
        return round(sum(sent) / model.weight.nbytes, 1)

    assert in_new_group(workers, run) == [2] * 8


class TestWhatWouldBreakThePromise:
    def test_ranks_that_begin_with_other_weights_get_rank_0s(self, workers):
        def run():
            torch.manual_seed(own_rank())
            model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))
            model.register_buffer("odd", torch.rand(3) < 0.5)
            with warnings_logged() as logged:
                accumulate_gradients(model, model, rows(4, 3), seed=0)
            return bits_of_state(model), grads(model), logged

        (*expected, _), found = run(), in_new_group(workers[:3], run)
        assert [list(each[:2]) for each in found] == [expected] * 3
        assert [len(logged) for *_, logged in found] == [1, 0, 0]
        assert "all now have rank 0's" in found[0][2][0]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda model, call: call.update(seed=9), "seed: rank 0 has 0, and rank 2 has 9"),
            (lambda model, call: call["microbatches"].pop(), "rank 0 has 4, and rank 2 has 3"),
            (lambda model, call: call["microbatches"].reverse(), "not its own share"),
            (lambda model, call: model[1].eval(), "eval mode.*call model.train"),
            (lambda model, call: model[0].bias.data.add_(1e-6), "0.bias differs .* rank 2"),
            (lambda model, call: model[1].running_var.add_(1), "1.running_var differs"),
            (lambda model, call: model[0].bias.requires_grad_(False), "rank 2 has"),
            (lambda model, call: model.append(nn.Linear(3, 3)), "rank 2 has .*2.weight"),
            (lambda model, call: call["patch"](torch, "__version__", "2.0"), "rank 2 has 2.0"),
            (
                lambda model, call: call["patch"]("torch.backends.cpu.get_cpu_capability", str),
                "ATEN_CPU_CAPABILITY",
            ),
        ],
    )
    def test_a_difference_is_named_on_every_rank(self, workers, change, message):
        def run():
            model = made(lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
            call = {"microbatches": rows(4, 2, 3), "seed": 0}
            accumulate_gradients(model, lambda x: model(x).sum(), **call)
            with pytest.MonkeyPatch.context() as patches:
                if own_rank() == 2:
                    change(model, call := call | {"patch": patches.setattr})
                    del call["patch"]
                with pytest.raises(comm.CollectiveMismatchError, match=message):
                    accumulate_gradients(model, lambda x: model(x).sum(), **call)

        in_new_group(workers[:3], run)

    @pytest.mark.parametrize("backend", ["rankwise", "gloo"])
    def test_a_failed_microbatch_changes_nothing_and_the_ranks_can_go_on(self, workers, backend):
        def run():
            model = made(MODELS["mlp"])

            def step(broken=None):
                def loss_fn(index):
                    loss = loss_on(model, [index, 9])
                    return {}["label"] if index == broken else loss

                accumulate_gradients(model, loss_fn, range(6), seed=0)

            step()
            before = bits_of_state(model), grads(model), bits(torch.get_rng_state())
            with pytest.raises((KeyError, comm.PeerLostError)) as caught:
                step(broken=3)
            assert before == (bits_of_state(model), grads(model), bits(torch.get_rng_state()))
            step()
            return grads(model), caught.value

        (expected, _), found = run(), in_new_group(workers[:3], run, backend)
        assert [each for each, _ in found] == [expected] * 3
        echo, cause, _ = (error for _, error in found)
        assert cause.__notes__ == ["in microbatch 3 of 6, on rank 1"]
        assert echo.rank == 1
        assert str(echo) == "rank 1 left the step: microbatch 3 raised KeyError: 'label'"

    def test_one_changed_element_of_a_large_weight_is_found_within_eight_steps(self, workers):
        def run():
            model, data = made(lambda: nn.Linear(9001, 1)), rows(2, 9001)
            accumulate_gradients(model, model, data, seed=0)
            model.weight.data[0, -1] += own_rank()
            with pytest.raises(comm.CollectiveMismatchError, match="weight differs"):
                [accumulate_gradients(model, model, data, seed=0) for _ in range(8)]
            model = copy.deepcopy(model) if own_rank() else model
            with pytest.raises(comm.CollectiveMismatchError, match="a new model"):
                accumulate_gradients(model, model, data, seed=0)

        in_new_group(workers[:2], run)

    def test_other_processors_are_warned_of(self, workers):
        def run():
            model = made(lambda: nn.Linear(2, 1))
            with pytest.MonkeyPatch.context() as patches, warnings_logged() as logged:
                patches.setattr(
                    "rankwise.train._gradients.agreement._cpu", lambda: "ab"[own_rank()]
                )
                accumulate_gradients(model, model, rows(2, 2), seed=0)
            return logged

        (warning,), () = in_new_group(workers[:2], run)
        assert "rank 0 and rank 1 have different processors (a; b)" in warning

    @pytest.mark.heavy
    def test_wrapped_models_are_refused(self, workers):
        def run():
            from torch.distributed.fsdp import fully_shard

            ddp = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
            for model in (ddp, nn.Sequential(ddp), fully_shard(nn.Linear(2, 2))):
                with pytest.raises(TypeError, match="parallel_strategy=None"):
                    accumulate_gradients(model, model, rows(2, 2), seed=0)

        in_new_group(workers[:2], run)

    @pytest.mark.parametrize(
        ("given", "error", "message"),
        [
            ({"model": print}, TypeError, "must be a torch.nn.Module"),
            ({"model": nn.ReLU()}, ValueError, "no parameter"),
            ({"model": nn.LazyLinear(1)}, ValueError, "weight has no values yet"),
            ({"model": nn.Sequential(nn.SyncBatchNorm(2))}, TypeError, "use plain batch norm"),
            ({"model": nn.Linear(2, 1)}, RuntimeError, "from this model"),
            ({"microbatches": []}, ValueError, "empty"),
            ({"microbatches": iter([1])}, TypeError, "a list_iterator is not"),
            ({"microbatches": {"x": 1}}, TypeError, "a dict is not"),
            ({"microbatches": [torch.ones(3, 2)]}, TypeError, r"one element, not shape \(3, 1\)"),
            ({"loss_fn": lambda x: 0.5}, TypeError, "one element, not float"),
            ({"seed": None}, TypeError, "seed must be an integer"),
        ],
    )
    def test_bad_arguments(self, given, error, message):
        model = nn.Linear(2, 1)
        call = {"model": model, "loss_fn": model, "microbatches": rows(2, 2), "seed": 0}
        with pytest.raises(error, match=message):
            accumulate_gradients(**call | given)

    def test_a_parameter_that_changes_in_the_forward_pass_is_refused(self):
        model = nn.Embedding(4, 1, max_norm=0.1)
        with pytest.raises(RuntimeError, match="changed the parameter weight"):
            accumulate_gradients(model, model, torch.arange(4), seed=0)

    @pytest.mark.parametrize("is_trained", [True, False])
    def test_a_plain_tensor_outside_the_model_is_warned_of_if_it_lasts(self, is_trained):
        model, scale = nn.Linear(2, 1), torch.ones(1, requires_grad=True)

        def loss_of(x):
            return model(x) * (scale if is_trained else torch.ones(1, requires_grad=True))

        torch.set_num_threads(1)
        with warnings_logged() as logged:
            accumulate_gradients(model, loss_of, rows(2, 2), seed=0)
        assert ["not the model's" in each for each in logged] == [True] * is_trained

    @pytest.mark.parametrize(
        "batch_of",
        [
            lambda n: collections.UserDict(ids=torch.tensor([n])),  # as a tokenizer's output is
            lambda n: dataclasses.make_dataclass("Batch", ["ids"])(torch.tensor([n])),
            lambda n: [f"text {n}"],
            numpy.int64,
        ],
    )
    def test_ranks_that_pass_their_own_data_are_told_apart(self, batch_of):
        one, same, other = (agreement._sample([batch_of(n)]) for n in (1, 1, 2))
        assert one == same != other

    def test_state_outside_the_model_or_its_state_dict_is_warned_of_once(self):
        model, scale = nn.Linear(2, 1), nn.Parameter(torch.ones(1))
        model.register_buffer("calls", torch.zeros(()), persistent=False)
        torch.set_num_threads(8)
        with warnings_logged() as logged:
            for step in range(2):
                accumulate_gradients(
                    model, lambda x: model(x) * scale + model.calls.add_(1), rows(2, 2), seed=step
                )
        threads, buffer, parameter = logged
        assert "from 8 to 1" in threads
        assert "shape (1,) that is not the model's" in parameter
        assert "changed calls" in buffer
