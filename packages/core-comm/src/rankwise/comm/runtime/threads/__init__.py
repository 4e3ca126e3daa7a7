"""Threads and futures that stay usable after Ctrl-C, wherever it lands."""

from .finalizers import finalize
from .futures import GatherTimeout, Notifier, SafeFuture, gather, wait_for_any, wait_for_futures
from .serial import SerialExecutor, SerialExecutors, settle, start_call, submit_to_each
