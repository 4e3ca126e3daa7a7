"""First contact through a store: what it costs, and whom it blames. The ranks are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rankwise import comm
from rankwise.comm.runtime.platform import Place, Process
from rankwise.comm.runtime.rendezvous import Member, Rendezvous, host_store
from rankwise.comm.runtime.rendezvous.rows import StoreRows
from testkit.processes import eventually


class PlainStore(dist.Store):
    """A user's store, with none of the optional methods."""

    def __init__(self):
        super().__init__()
        self.values, self.calls, self.threads = {}, 0, set()

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values[key]

    def add(self, key, amount):
        self.values[key] = b"%d" % (total := int(self.values.get(key, 0)) + amount)
        return total

    def check(self, keys):
        self.calls += 1
        return all(key in self.values for key in keys)


class BatchingStore(PlainStore):
    def multi_get(self, keys):
        self.calls += 1
        return [self.values[key] for key in keys]

    def get(self, key):
        self.calls += 1
        return self.values[key]

    def check(self, keys):
        self.threads.add(threading.get_native_id())
        return super().check(keys)


def meet(store, rank, size, timeout=60):
    return Rendezvous(
        store, rank, Member(Place.here(), Process.current(), "shm", size, None), timeout
    )


@pytest.mark.parametrize("kind", ["tcp", "ipv6", "file", "hash", "plain"])
def test_any_store_gives_every_rank_all_values(kind, tmp_path):
    store = {
        "tcp": lambda: host_store("localhost", 60),
        "ipv6": lambda: host_store("::1", 60),
        "file": lambda: dist.FileStore(str(tmp_path / "store")),
        "hash": dist.HashStore,
        "plain": PlainStore,
    }[kind]()
    with ThreadPoolExecutor(5) as ranks:
        results = ranks.map(lambda rank: meet(store, rank, 5).gather("x", -rank, int), range(5))
        assert list(results) == [[0, -1, -2, -3, -4]] * 5


def test_a_thousand_rows_take_few_calls():
    store = BatchingStore()
    rows = StoreRows(store, "x", 1024)
    for rank in range(1024):
        store.set(f"x/{rank}", b"%d" % rank)
    del store.values["x/500"]
    for _ in range(100):
        assert rows.poll() is None
    assert rows.missing(range(1024)) == [500]
    rows.put(500, b"500")
    assert rows.poll() == [b"%d" % rank for rank in range(1024)]
    assert store.calls < 100 + 50


def test_all_polls_of_a_wait_share_one_thread():
    store = BatchingStore()
    with pytest.raises(comm.CollectiveTimeoutError):
        meet(store, 0, 2, timeout=0.2)
    assert len(store.threads) == 1


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["put", "put", "withdraw"]))))
def test_rows_are_complete_exactly_when_every_rank_has_a_value(events):
    store, held = dist.HashStore(), {}
    ours = StoreRows(store, "x", 5)
    for step, (rank, event) in enumerate(events):
        if event == "put":
            held[rank] = b"%d" % step
            StoreRows(store, "x", 5).put(rank, held[rank])
        else:
            held.pop(rank, None)
            StoreRows(store, "x", 5).withdraw(rank)
        assert ours.poll() == ([held[each] for each in range(5)] if len(held) == 5 else None)
        missing = ours.missing(range(5))
        assert not held.keys() & missing
        assert bool(missing) == (len(held) < 5)


def test_a_rank_that_gave_up_is_missing_only_for_those_that_came_after_it():
    store = dist.HashStore()
    first, second, third = (StoreRows(store, "x", 4) for _ in range(3))
    first.put(0, b"")
    second.put(1, b"")
    first.withdraw(0)
    third.put(2, b"")
    assert (second.missing(range(4)), third.missing(range(4))) == ([3], [0, 3])
    first.put(3, b"")
    assert second.missing(range(4)) == [0]


def test_a_rank_can_withdraw_and_come_back_while_another_waits():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as ranks:
        patient = ranks.submit(meet, store, 0, 3)
        eventually(lambda: store.check(["rankwise/1/member/0"]))
        with pytest.raises(comm.CollectiveTimeoutError) as caught:
            meet(store, 1, 3, timeout=0.1)
        assert caught.value.missing_ranks == [2]
        others = [ranks.submit(meet, store, rank, 3) for rank in (2, 1)]
        assert [len(each.result().members) for each in (patient, *others)] == [3] * 3
