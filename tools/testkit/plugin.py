"""The pytest plugin: `--all`, seeded hypothesis, and test code that workers can run."""

import gc
import os
import signal
from pathlib import Path

import cloudpickle
import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `heavy`")


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A test must never join a cluster that the developer happens to use.
    os.environ.pop("RAY_ADDRESS", None)
    # torch's stores look up their host's name, and a lost answer would stall a test for 5 s.
    os.environ.setdefault("RES_OPTIONS", "timeout:1 attempts:5")
    # Or NumPy's threads spin for a tenth of a second in each new process.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    kit = Path(__file__).parent
    paths = [kit.parent, kit / "startup", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)


def pytest_collection_finish():
    gc.freeze()  # so that a test's own `gc.collect()` needn't walk all that was imported


def pytest_unconfigure():
    gc.unfreeze()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("heavy")])
        items[:] = [item for item in items if not item.get_closest_marker("heavy")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A server takes any GPU that it sees, so its tests see one only if they are marked for it."""
    is_marked = item.get_closest_marker("gpu") or item.get_closest_marker("multi_gpu")
    if is_marked or "serve" not in item.location[0] or not torch.cuda.device_count():
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


def pytest_runtest_setup(item):
    needs = [1 for _ in item.iter_markers("gpu")]
    needs += [mark.kwargs.get("count", 2) for mark in item.iter_markers("multi_gpu")]
    if needs and (found := torch.cuda.device_count()) < max(needs):
        pytest.skip(f"needs {max(needs)} CUDA device(s), and torch sees {found}")
    if needs and not torch.cuda.is_available():
        pytest.skip("torch can't use the CUDA devices; is the driver too old for it?")
    if needs and "serve" in item.location[0] and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("serving needs compute capability 8.0")


@pytest.fixture(autouse=True, scope="module")
def _test_code_travels_by_value(request):
    """Workers can't import a test module by name."""
    cloudpickle.register_pickle_by_value(request.module)
