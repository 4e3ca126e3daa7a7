"""`prepare_data_loader`, against what the same loader gives in plain PyTorch."""

import itertools
import random

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from rankwise import train
from rankwise.train._data.rank_sampler import every_nth
from rankwise.train.torch import prepare_data_loader
from testkit.training import rank

DATA = range(24)


@pytest.fixture(scope="module")
def on_ranks():
    executor = train.BackendExecutor(train.BackendConfig(), 2)
    executor.start()
    yield lambda function: executor.start_training(function) or executor.finish_training()
    executor.shutdown()


def seed_all(seed):
    torch.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)
    return torch.Generator().manual_seed(seed)


def batches(loader, most=None):
    return [torch.as_tensor(batch).view(-1).tolist() for batch in itertools.islice(loader, most)]


def samples(loader):
    return sum(batches(loader), [])  # noqa: RUF017


def interleaved(by_rank):
    return list(itertools.chain(*zip(*by_rank, strict=True)))


class Drawing(Sampler):
    """Draws as it goes, from every kind of generator, and has no length."""

    def __init__(self, seed):
        self.bits, self.python = numpy.random.default_rng(seed), random.Random(seed)

    def __iter__(self):
        for _ in range(12):
            own = self.bits.integers(24) + self.python.randrange(24)
            yield int(own + numpy.random.randint(24) + random.randrange(24)) % 24


LOADERS = {
    "sequential": lambda _: DataLoader(DATA, 4),
    "shuffled": lambda _: DataLoader(DATA, 4, shuffle=True),
    "generator": lambda g: DataLoader(DATA, 4, shuffle=True, generator=g),
    "unbatched": lambda _: DataLoader(DATA, None, shuffle=True),
    "replacement": lambda g: DataLoader(DATA, 4, sampler=RandomSampler(DATA, True, 100, g)),
    "weighted": lambda _: DataLoader(DATA, 4, sampler=WeightedRandomSampler(DATA, 40)),
    "subset": lambda g: DataLoader(DATA, 3, sampler=SubsetRandomSampler(range(4, 14), g)),
    "list": lambda _: DataLoader(DATA, 2, sampler=[5, 3, 3, 1]),
    "own": lambda g: DataLoader(DATA, 2, sampler=Drawing(g.initial_seed())),
    "workers": lambda g: DataLoader(
        DATA, 4, shuffle=True, generator=g, num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.parametrize("seed_step", [0, 1], ids=["seeded alike", "seeded by rank"])
@pytest.mark.parametrize("kind", LOADERS)
def test_the_ranks_share_the_epochs_of_rank_0s_plain_loader(on_ranks, kind, seed_step):
    def epochs(seed, prepare):
        loader = prepare(LOADERS[kind](seed_all(seed)))
        return [samples(loader) for _ in range(3)]

    by_rank = on_ranks(lambda: epochs(7 + seed_step * rank(), prepare_data_loader))
    assert list(map(interleaved, zip(*by_rank, strict=True))) == epochs(7, lambda plain: plain)


@pytest.mark.parametrize("kind", ["shuffled", "generator", "weighted", "own"])
def test_after_set_epoch_the_order_depends_on_the_seed_and_the_epoch_alone(on_ranks, kind):
    def order(seed, epoch):
        loader = prepare_data_loader(LOADERS[kind](seed_all(seed)))
        assert isinstance(loader.sampler, DistributedSampler)
        torch.rand(random.SystemRandom().randrange(1, 99))
        loader.sampler.set_epoch(epoch)
        return samples(loader)

    by_rank = on_ranks(lambda: [order(*each) for each in [(1, 1), (1, 1), (2, 1), (1, 2), (2, 0)]])
    first, again, *others = map(interleaved, zip(*by_rank, strict=True))
    assert first == again
    assert len({tuple(each) for each in [first, *others]}) == 4


def test_what_one_rank_draws_or_peeks_at_leaves_the_cover_exact(on_ranks):
    class Lazy(Sampler):
        def __iter__(self):
            left = list(DATA)
            while left:
                yield left.pop(int(torch.randint(len(left), ())))

    def epoch():
        loader = prepare_data_loader(DataLoader(DATA, 2, sampler=Lazy()))
        loader.sampler.set_epoch(0)
        if rank() == 0:
            next(iter(loader))
        return [
            int(sample) for batch in loader for sample in batch if torch.rand(1 + rank())[0] < 1
        ]

    assert sorted(interleaved(on_ranks(epoch))) == list(DATA)


def test_a_loader_on_one_rank_alone_does_not_wait_for_a_rank_that_returned(on_ranks):
    def work(lone):
        return rank() == lone and len(samples(prepare_data_loader(LOADERS["shuffled"](None))))

    assert [on_ranks(lambda r=lone: work(r)) for lone in (0, 1)] == [[12, False], [False, 12]]


def test_samplers_with_no_length_or_no_end(on_ranks):
    class ByBudget:
        def __iter__(self):
            batch = []
            for each in ([0, 1, 2], [3], [4, 5]):
                batch[:] = each
                yield batch

    def work():
        budgeted = prepare_data_loader(DataLoader(DATA, batch_sampler=ByBudget()))
        with pytest.raises(TypeError, match="len"):
            len(budgeted)
        endless = prepare_data_loader(DataLoader(DATA, 2, sampler=itertools.cycle(DATA)))
        return batches(budgeted), batches(endless, 2), batches(endless, 1)

    assert on_ranks(work) == [
        ([[0, 1, 2], [4, 5]], [[0, 2], [4, 6]], [[8, 10]]),
        ([[3], [0, 1, 2]], [[1, 3], [5, 7]], [[9, 11]]),
    ]


def test_a_subclass_and_its_options_are_kept_and_the_original_is_unchanged(on_ranks):
    class Scaling(DataLoader):
        def __init__(self, factor):
            super().__init__(DATA, 5, drop_last=True, collate_fn=sum)
            self.factor = factor

        def __iter__(self):
            return (self.factor * batch for batch in super().__iter__())

    def work():
        plain = Scaling(10)
        loader = prepare_data_loader(prepare_data_loader(plain))
        return type(loader).__name__, len(loader), list(loader), len(list(plain))

    assert on_ranks(work) == [("Scaling", 2, [200, 700], 4), ("Scaling", 2, [250, 750], 4)]


def test_the_users_sampler_is_still_reached(on_ranks):
    class Rotating(Sampler):
        start = 0

        def set_epoch(self, epoch):
            self.start = epoch

        def __iter__(self):
            return iter(range(self.start, self.start + 4))

    def work():
        rotating = prepare_data_loader(
            DataLoader(DATA, batch_sampler=BatchSampler(Rotating(), 2, False))
        )
        rotating.sampler.set_epoch(10)
        weighted = prepare_data_loader(LOADERS["weighted"](None))
        weighted.sampler.weights = torch.eye(len(weighted.sampler.weights))[3]
        return batches(rotating), set(samples(weighted))

    assert on_ranks(work) == [([[10, 11]], {3}), ([[12, 13]], {3})]


def test_a_loader_that_would_give_every_rank_everything_is_refused(on_ranks):
    class Begun(DataLoader):
        def __init__(self):
            super().__init__(DATA)
            self.iterator = super().__iter__()

    class Direct(DataLoader):
        def __iter__(self):
            return iter(self.dataset)

    def work():
        for loader in (Begun(), Direct(DATA), [[0], [1]]):
            with pytest.raises(TypeError, match="add_dist_sampler=False"):
                prepare_data_loader(loader)
            assert prepare_data_loader(loader, add_dist_sampler=False) is loader

    on_ranks(work)


@given(st.integers(1, 20), st.integers(1, 6))
def test_the_last_row_is_filled_as_distributed_sampler_fills_it(size, world):
    for each in range(world):
        expected = DistributedSampler(range(size), world, each, shuffle=False)
        assert list(every_nth(range(size), each, world)) == list(expected)
