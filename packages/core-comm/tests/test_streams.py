"""Host backends and users' own, given tensors that a kernel on the caller's stream still writes."""

import contextlib

import pytest
import torch

from rankwise import comm
from testkit import pretend
from testkit.ranks import on_ranks


@pytest.fixture(scope="module")
def workers():
    with comm.WorkerGroup(2, launcher="mp") as group:
        yield group.workers


@contextlib.contextmanager
def being_filled(place, value):
    """A tensor that gets its value only when the current stream, not the default one, gets on."""
    with (
        pretend.gpus() if place == "pretend" else contextlib.nullcontext(),
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        if place == "pretend":
            values = torch.zeros(4)
            memory = values.numpy()
            pretend.cuda.later(0.3, lambda: memory.fill(value))
        else:
            values = torch.zeros(4, device="cuda")
            torch.cuda._sleep(500_000_000)
            values.fill_(value)
        yield values


PLACES = ["pretend", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_an_async_operation_starts_after_the_callers_stream(workers, backend, place):
    def work(c):
        out = torch.zeros(8)
        with being_filled(place, c.rank + 1) as values:
            c.allgather(values, out, async_op=True).wait()
        return out.tolist()

    assert on_ranks(workers, backend, work) == [[1] * 4 + [2] * 4] * 2


@pytest.mark.parametrize("place", PLACES)
def test_a_users_backend_is_called_on_the_callers_stream(workers, place):
    class Recorder(comm.Communicator):
        def broadcast(self, buf, root):
            seen.append(torch.cuda.current_stream(0))

    def work():
        store = torch.distributed.HashStore()
        with (
            comm.init(lambda *_: Recorder(0, 1), rank=0, world_size=1, store=store) as c,
            being_filled(place, 1) as values,
        ):
            c.broadcast(values, 0)
            return seen == [torch.cuda.current_stream(0)]

    seen = []
    assert workers[0].execute(work)
