"""Serving's GPU code in a worker: on a GPU, or on CPU tensors under Triton's interpreter.

Triton decides between the two when it is imported, so no test imports it in pytest's own process.
"""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rankwise import comm

# For a fixture's `params`, so that one body is tested in both ways.
PLACES = ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]
HEAVY_PLACES = [pytest.param("interpreter", marks=pytest.mark.heavy), PLACES[1]]


@contextlib.contextmanager
def environment(place):
    """Processes that start inside this run `--device cuda` there."""
    with pytest.MonkeyPatch.context() as patch:  # it restores this variable, and no other
        patch.setenv("TRITON_INTERPRET", str(int(place == "interpreter")))
        yield


@contextlib.contextmanager
def gpu_worker(place):
    """Gives `run(function, *args)`, which calls `function(device, *args)` in a worker."""
    resources = {"GPU": 1} if place == "gpu" else None
    with (
        environment(place),
        comm.WorkerGroup(1, launcher="mp", resources_per_worker=resources) as g,
    ):
        run = functools.partial(g.workers[0].execute, _on_device, place)
        run.place = place
        yield run


def _on_device(place, function, *args):
    if place == "gpu":
        return function(torch.device("cuda", torch.cuda.current_device()), *args)
    if place == "compiler":  # neither interpreted nor on a GPU
        return function(torch.device("meta"), *args)
    torch.set_num_threads(1)
    with poisoned_memory(), recorded_graphs():
        return function(torch.device("cpu"), *args)


@contextlib.contextmanager
def poisoned_memory():
    """`torch.empty` gives NaNs, as a GPU's may."""
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph, and is as blind as one.

    A replay runs no Python of the product's: only the captured ops and kernels, on the very same
    memory, with the grids and numbers that they had then.
    """

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture read a value"
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self._calls.append((functools.partial(op, *args, **kwargs or {}), result))
        return result

    def launch(self, run, *args, **kwargs):
        self._calls.append((functools.partial(run, *args, **kwargs), None))
        with _disable_current_modes():
            run(*args, **kwargs)

    def replay(self):
        for call, result in self._calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@contextlib.contextmanager
def _capture(graph, pool, capture_error_mode):
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    with (
        graph,
        mock.patch.object(InterpretedFunction, "run", lambda *a, **k: graph.launch(run, *a, **k)),
    ):
        yield


def recorded_graphs():
    return mock.patch.multiple(
        torch.cuda, CUDAGraph=RecordedGraph, graph=_capture, graph_pool_handle=object
    )
