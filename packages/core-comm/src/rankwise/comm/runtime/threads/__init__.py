"""Threads and futures that stay usable after Ctrl-C, wherever it lands."""

from rankwise.comm.runtime.threads.finalizers import finalize
from rankwise.comm.runtime.threads.futures import (
    Notifier,
    SafeFuture,
    wait_for_any,
    wait_for_futures,
)
from rankwise.comm.runtime.threads.gathering import GatherTimeout, gather
from rankwise.comm.runtime.threads.serial import (
    SerialExecutor,
    SerialExecutors,
    settle,
    start_call,
    submit_to_each,
)
