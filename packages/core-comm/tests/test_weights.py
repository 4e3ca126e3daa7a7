"""Who sends which part of a weight to whom, and what `push_weights` makes of bad calls."""

import itertools
import socket

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankwise import comm
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding import client
from rankwise.comm.runtime.resharding.boxes import Part, is_tiled, route, within
from rankwise.comm.runtime.resharding.payload import payload_of
from rankwise.comm.runtime.resharding.protocol import UpdateRequest

SHAPE = (7, 5)
WHOLE = ((0, 7), (0, 5))


def spans(size):
    cuts = st.lists(st.integers(0, size), max_size=2)
    return cuts.map(lambda inner: list(itertools.pairwise([0, *sorted(inner), size])))


grids = st.tuples(*map(spans, SHAPE)).map(lambda axes: list(itertools.product(*axes)))


@given(grids, st.integers(1, 3), grids)
def test_each_wanted_number_is_sent_once_and_no_other(shards, copies, slices):
    held = [[Part("w", box)] for box in shards * copies]
    routes = route(held, [[Part("w", box)] for box in slices], lambda *_: True)
    for receiver, wanted in enumerate(slices):
        counts, expected = torch.zeros(SHAPE), torch.zeros(SHAPE)
        expected[within(wanted, WHOLE)] = 1
        for (part,), by_receiver in zip(held, routes, strict=True):
            for chunk in by_receiver[receiver]:
                counts[within(part.box, WHOLE)][within(chunk.box, part.box)] += 1
        assert torch.equal(counts, expected)


@given(grids, grids, st.integers(0, 3))
def test_only_shards_that_cover_a_tensor_once_count_as_tiled(one, other, dropped):
    assert is_tiled(SHAPE, one * 2)
    boxes, counts = {*one[dropped:], *other[:dropped]}, torch.zeros(SHAPE)
    for box in boxes:
        counts[within(box, WHOLE)] += 1
    assert (counts == 1).all() or not is_tiled(SHAPE, boxes)


def test_copies_share_the_work_and_the_near_one_goes_first():
    parts = [Part(name, WHOLE) for name in "abcd"]
    shared = route([parts, parts], [parts], lambda *_: True)
    assert [len(own) for (own,) in shared] == [2, 2]
    near = route([parts, parts], [parts], lambda sender, _: sender == 1)
    assert [len(own) for (own,) in near] == [0, 4]


def test_wrappers_leave_no_trace_in_the_names():
    state = {"module._orig_mod.a.weight": torch.ones(1), "module.b._orig_mod.bias": torch.ones(1)}
    assert list(payload_of(state).state) == ["a.weight", "b.bias"]


def test_a_partial_push_of_a_module_leaves_out_what_is_frozen():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].weight.requires_grad_(False)
    assert list(payload_of(model, partial=True).state) == ["0.bias", "1.weight", "1.bias"]
    assert payload_of(model.state_dict(), partial=True).state.keys() == model.state_dict().keys()


def test_only_a_new_kind_of_push_has_a_field_that_older_servers_refuse():
    def fields(**kind):
        request = UpdateRequest("job", 0, 1, 1, Place.here(), [], **kind)
        return list(msgspec.to_builtins(request))

    assert fields() == ["job", "rank", "world_size", "timeout", "place", "holdings"]
    assert fields(partial=True) == [*fields(), "partial"]


@pytest.fixture
def mute():
    """A port that takes connections and says nothing, as a frozen server's does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"model": [torch.ones(1)]}, TypeError, "a module or a state dict, not a list"),
        ({"model": {"model": {}}}, TypeError, "a dict under 'model'"),
        ({"model": {"w": torch.ones(1, device="meta")}}, ValueError, "w is on the meta device"),
        ({"model": {"q.lora_A.weight": torch.ones(1)}}, ValueError, "give the PEFT model itself"),
        ({"adapter": "sql"}, TypeError, "adapter needs a PEFT model, not a dict"),
        ({"adapter": True}, ValueError, "adapter must be the name"),
        ({"adapter": "sql", "partial": True}, ValueError, "an adapter is pushed whole"),
        ({"url": "127.0.0.1:8000"}, ValueError, "url must be like"),
        ({"key": "a\r\nHost: b"}, ValueError, "key must be"),
        ({"key": None}, ValueError, "key must be"),
        ({"timeout": float("inf")}, ValueError, "at most 3600 s"),
    ],
)
def test_bad_arguments(mute, wrong, error, message):
    with pytest.raises(error, match=message):
        comm.push_weights(**{"model": {}, "url": mute[1], "key": "k"} | wrong)


def test_a_frozen_or_absent_server(mute, monkeypatch):
    listener, url = mute
    monkeypatch.setattr(client, "_GRACE_SECONDS", 0.1)
    with pytest.raises(comm.CollectiveTimeoutError, match=f"{url} did not finish the push"):
        comm.push_weights({}, url, "k", timeout=0.1)
    listener.shutdown(socket.SHUT_RDWR)
    with pytest.raises(comm.PeerLostError, match=f"{url} died or can't be reached"):
        comm.push_weights({}, url, "k")
