"""Doubles for the hardware that CI lacks: GPUs as torch shows them, and NCCL as CuPy does."""

import contextlib

from testkit.pretend import cuda, nccl


@contextlib.contextmanager
def gpus(count=8, cupy="14.2.0"):
    """Inside, this machine has GPUs that no one has used yet. Breaking NCCL's rules fails it."""
    with cuda.installed(count), nccl.installed(cupy):
        yield


_for_good = contextlib.ExitStack()


def gpus_for_good(count=8):
    _for_good.enter_context(gpus(count))
