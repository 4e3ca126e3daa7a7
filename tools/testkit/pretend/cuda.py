"""torch.cuda's devices, streams, events and graphs, over CPU tensors.

Each stream is a thread, and NCCL's calls really run there, later. torch's own operations run at
once, but first wait for the current stream and for no other. So code that forgets to order two
streams computes on stale values, as it would on a GPU. `Stream()` deals out 32 streams in turn, as
torch's does.
"""

import collections
import contextlib
import itertools
import os
import queue
import threading
import time
import types
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from rankwise.comm.devices import visible_ids
from rankwise.comm.runtime.platform import cuda_driver, gpus
from rankwise.comm.runtime.platform.gpus import Gpu

_here = threading.local()
_state = types.SimpleNamespace(count=0, is_initialized=False, capture=None, defaults={}, pools={})
streams = weakref.WeakValueDictionary()  # by pointer
_pointers = itertools.count(1)
_pointed_to = weakref.WeakValueDictionary()  # storages, by address
_POOL_STREAMS = 32


class Event:
    def __init__(self):
        self.reached, self.is_captured = threading.Event(), False

    def query(self):
        assert not self.is_captured, "an event that was recorded in a capture can't be queried"
        return self.reached.is_set()


class Stream:
    def __init__(self, index):
        self.index = index
        self.device = torch.device("cuda", self.index)
        self.cuda_stream = next(_pointers)
        self._jobs, self._is_running, self._lock = queue.SimpleQueue(), False, threading.Lock()
        streams[self.cuda_stream] = self

    def enqueue(self, job):
        if self._is_capturing():
            _state.capture.jobs.append(job)
            return
        with self._lock:
            self._jobs.put(job)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="pretend-stream", daemon=True).start()

    def _run(self):
        while True:
            with self._lock:
                if self._jobs.empty():
                    self._is_running = False
                    return
            self._jobs.get()()

    def _is_capturing(self):
        return _state.capture is not None and self in _state.capture.streams

    def record_event(self):
        event = Event()
        if self._is_capturing():
            event.is_captured = True
        elif self._is_running:
            self.enqueue(event.reached.set)
        else:
            event.reached.set()
        return event

    def wait_event(self, event):
        if event.is_captured:
            _state.capture.streams.add(self)
        elif not event.query():
            self.enqueue(event.reached.wait)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        assert not self._is_capturing(), "a stream can't be waited for while it is captured"
        self.record_event().reached.wait()


def _from_pool(device=None, priority=0):
    index = current_device() if device is None else getattr(device, "index", device)
    if (index, priority) not in _state.pools:
        pool = itertools.cycle([Stream(index) for _ in range(_POOL_STREAMS)])
        _state.pools.setdefault((index, priority), pool)
    return next(_state.pools[index, priority])


class _Driver:
    """What `libcuda` does to make a stream. A context is its device's index, plus one."""

    def __init__(self):
        self.created = {}

    def cuDeviceGet(self, device, ordinal):
        device.contents.value = ordinal
        return 0 if ordinal < len(_gpu_ids()) else 101

    def cuDevicePrimaryCtxRetain(self, context, device):
        context.contents.value = device.value + 1

    def cuCtxPushCurrent_v2(self, context):
        vars(_here).setdefault("contexts", []).append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        context.contents.value = _here.contexts.pop()

    def cuStreamCreateWithPriority(self, pointer, flags, priority):
        assert flags == 1, "any other stream waits for the default one"
        stream = Stream(_here.contexts[-1] - 1)
        self.created[stream.cuda_stream] = stream
        pointer.contents.value = stream.cuda_stream

    def wrap(self, pointer, device):
        assert self.created[pointer].index == device
        return self.created[pointer]


class Memory:
    """What a queued kernel points to. It is kept from the CPU's allocator, to do no real harm.

    CUDA's allocator may give freed memory at once to the stream that it was allocated on.
    """

    def __init__(self, pointer, stream):
        (self._storage,) = (
            storage
            for address, storage in list(_pointed_to.items())
            if address <= pointer < address + storage.nbytes()
        )
        self._stream, self._is_captured = stream, stream._is_capturing()

    def may_be_reused(self):
        """To be asked while the kernel runs."""
        home = getattr(self._storage, "home", None) or _default_stream(self._stream.index)
        if isinstance(home, Graph) or torch._C._storage_Use_Count(self._storage._cdata) > 1:
            return False
        # A stream that is busy may be waiting for this very kernel.
        return self._is_captured or not home._is_running


class Graph:
    """Of NCCL's calls only."""

    def __init__(self):
        self.jobs, self.streams = [], set()

    def replay(self):
        for job in self.jobs:
            current_stream().enqueue(job)


@contextlib.contextmanager
def _graph(graph):
    current_stream().synchronize()
    with _use_stream(_from_pool()):
        graph.streams, _state.capture = {current_stream()}, graph
        try:
            yield
        finally:
            _state.capture = None


def later(seconds, function):
    """Queues a kernel that takes so long, and then does `function()`."""
    current_stream().enqueue(lambda: time.sleep(seconds) or function())


def on_host(tensor):
    """Every other tensor passes for one on the GPU."""
    tensor.untyped_storage().is_on_host = True
    return tensor


def _gpu_ids():
    """The GPU behind each device. In a mask, GPU-3 is GPU 3, and MIG-3-a a slice of it."""
    mask = visible_ids("CUDA_VISIBLE_DEVICES", os.environ)
    if mask is None:
        return list(range(_state.count))
    return [int(each if each.isdecimal() else each.split("-")[1]) for each in mask]


def current_device():
    _state.is_initialized = True
    return getattr(_here, "device", 0)


def current_gpu():
    return _gpu_ids()[current_device()]


def _set_device(device):
    index = getattr(device, "index", device)
    assert 0 <= index < len(_gpu_ids()), "invalid device ordinal"
    _here.device, _state.is_initialized = index, True


def _properties(index):
    _state.is_initialized = True
    return types.SimpleNamespace(pci_domain_id=0, pci_bus_id=_gpu_ids()[index], pci_device_id=0)


def current_stream(device=None):
    index = current_device() if device is None else getattr(device, "index", device)
    if chosen := vars(_here).get(f"stream {index}"):
        return chosen
    return _default_stream(index)


def _default_stream(index):
    return _state.defaults.get(index) or _state.defaults.setdefault(index, Stream(index))


def _set_stream(stream):
    _set_device(stream.index)
    vars(_here)[f"stream {stream.index}"] = stream
    if not hasattr(_here, "mode"):  # torch keeps modes by thread
        _here.mode = _AfterTheStream().__enter__()


@contextlib.contextmanager
def _use_stream(stream):
    device, before = current_device(), current_stream(stream.index)
    _set_stream(stream)
    try:
        yield
    finally:
        _set_stream(before)
        _set_device(device)


class _AfterTheStream(TorchFunctionMode):
    # What reads no values. Of the properties, `is_cpu` comes before a copy to the host.
    ABOUT_FORM = (
        *(
            "__get__",
            "__len__",
            "as_strided",
            "data_ptr",
            "detach",
            "dim",
            "element_size",
            "promote_types",
            "empty",
        ),
        *(
            "is_conj",
            "is_contiguous",
            "is_neg",
            "narrow",
            "numel",
            "stride",
            "untyped_storage",
            "view",
        ),
    )

    def __torch_function__(self, function, classes, args=(), kwargs=None):
        is_download = function == torch.Tensor.is_cpu.__get__
        if _state.is_initialized and (function.__name__ not in self.ABOUT_FORM or is_download):
            current_stream().synchronize()
        result = function(*args, **kwargs or {})
        if _state.is_initialized and function.__name__ == "data_ptr":
            storage = args[0].untyped_storage()
            _pointed_to[storage.data_ptr()] = storage
        elif _state.is_initialized and _is_new(result, args):
            stream = current_stream()
            result.untyped_storage().home = _state.capture if stream._is_capturing() else stream
        return result


def _is_new(result, args):
    def memory(each):
        is_dense = type(each) is torch.Tensor and each.layout is torch.strided
        return each.untyped_storage() if is_dense else None

    return memory(result) is not None and all(memory(x) is not memory(result) for x in args)


@contextlib.contextmanager
def installed(count):
    _state.count, _state.is_initialized, _state.defaults = count, False, {}
    _state.pools, driver = {}, _Driver()
    functions = {
        "CUDAGraph": Graph,
        "ExternalStream": driver.wrap,
        "Stream": _from_pool,
        "current_device": current_device,
        "current_stream": current_stream,
        "device_count": lambda: len(_gpu_ids()),
        "get_device_properties": _properties,
        "graph": _graph,
        "init": current_device,
        "is_available": lambda: bool(_gpu_ids()),
        "is_current_stream_capturing": lambda: current_stream()._is_capturing(),
        "is_initialized": lambda: _state.is_initialized,
        "set_device": _set_device,
        "set_stream": _set_stream,
        "stream": _use_stream,
    }
    with (
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(cuda_driver, "_driver", return_value=driver),
        mock.patch.object(gpus, "_spare_streams", collections.defaultdict(list)),
        mock.patch.multiple(
            Gpu,
            device=torch.device("cpu"),
            holds=lambda gpu, tensor: not hasattr(tensor.untyped_storage(), "is_on_host"),
            has_reached=lambda gpu, event: event.query(),
            adopt_thread=lambda gpu: _set_device(gpu.index),
        ),
        _AfterTheStream() as _here.mode,
    ):
        try:
            yield
        finally:
            vars(_here).clear()
