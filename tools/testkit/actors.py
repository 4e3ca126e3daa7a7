"""An actor class for graph tests, and helpers that start it on local workers or on Ray."""

import asyncio
import contextlib
import ctypes
import gc
import os
import threading
import time
from unittest import mock

import psutil
import torch

from rankwise import comm, dag


class Box:
    """Calls whatever function it is given, so that each test can say what its actors do."""

    def __init__(self):
        self.log = []

    def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def with_self(self, function, *args):
        return function(self, *args)

    def echo(self, value):
        return value

    def add(self, *values):
        return sum(values)

    def record(self, value):
        self.log.append(value)
        return value

    def nap(self, seconds):
        time.sleep(seconds)
        return seconds

    def fill(self, value, shape=(4,), dtype=torch.float32):
        return torch.full(shape, value, dtype=dtype)


class AsyncBox(Box):
    async def later(self, value):
        await asyncio.sleep(0.001)
        return value + 1


@contextlib.contextmanager
def local_actors(count, cls=Box):
    with comm.WorkerGroup(count, launcher="mp") as group:
        yield [dag.actor(handle) for handle in group.create(cls)]


@contextlib.contextmanager
def actors_on_two_nodes(count):
    """The last actor is on another node, as far as the driver can tell."""
    with local_actors(count) as actors, mock.patch.dict(os.environ, RANKWISE_NODE_ID="near"):
        ask(actors[-1], lambda _: os.environ.update(RANKWISE_NODE_ID="far"))
        yield actors


def ray_actors(count, cls=Box, **options):
    import ray

    remote = ray.remote(cls).options(num_cpus=0, **options)
    return [dag.actor(remote.remote()) for _ in range(count)]


def ask(actor, function, *args):
    """An ordinary call of `function(the instance, *args)`."""
    return actor._call(function, *args).result(60)


def pid_of(actor):
    return ask(actor, lambda _: os.getpid())


def loops(_):
    return [thread.name for thread in threading.enumerate() if "rankwise-dag" in thread.name]


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def resource_usage(_=None):
    """This process's descriptors, threads, mappings of Rankwise's memory, and bytes in use.

    The resident size would also count what malloc keeps for reuse, in each of its arenas.
    """
    gc.collect()
    me, mallinfo = psutil.Process(), ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    mapped, heap = (mallinfo().counts[index] for index in (4, 7))
    segments = sum("memfd:rankwise" in each.path for each in me.memory_maps(grouped=False))
    return me.num_fds(), me.num_threads(), segments, mapped + heap
