"""The few CUDA driver calls that torch doesn't expose."""

import ctypes
import functools

_NON_BLOCKING = 1
_RELAXED_CAPTURE_MODE = 2
NOT_READY = 600


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"CUDA's {name} failed with error {status}; check nvidia-smi")


def query_event(event: int) -> int:
    """The event's CUDA status: 0 once it has completed."""
    return int(_driver().cuEventQuery(ctypes.c_void_p(event)))


def relax_capture_mode() -> None:
    """Lets this thread call CUDA while another thread captures a graph."""
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.pointer(ctypes.c_int(_RELAXED_CAPTURE_MODE)))


def create_stream(index: int, priority: int) -> int:
    """Creates a stream in torch's CUDA context, which may not be current on this thread yet."""
    device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.pointer(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuStreamCreateWithPriority", ctypes.pointer(stream), _NON_BLOCKING, priority)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.pointer(context))
    assert stream.value is not None
    return stream.value
