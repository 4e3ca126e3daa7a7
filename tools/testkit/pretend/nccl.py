"""`cupy.cuda.nccl`, over Unix sockets and the pointers that it is given.

It is as unkind as NCCL. A call waits for its peers until it is aborted, dead or not. A send waits
for its receive. A communicator's calls run one after another, whatever their streams. A peer's
first transfer blocks the host. Half types are rounded after every addition, and NaN loses to
numbers. A kernel needs its memory until it has run. Whatever NCCL forbids is added to
`violations`, and raised.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import types

import pytest
import torch

from testkit.pretend import cuda
from testkit.pretend.wires import Aborted, Wires
from testkit.processes import eventually

NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
available = True

_DTYPES = [torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64]
_DTYPES += [torch.float16, torch.float32, torch.float64, torch.bfloat16]
_COMBINE = [torch.add, torch.mul, torch.fmax, torch.fmin, torch.add]

violations = []
alive = set()  # the communicators that were neither aborted nor destroyed
_group = threading.local()


class NcclError(RuntimeError):
    pass


def _require(condition, rule):
    if not condition:
        violations.append(rule)
        raise NcclError(f"NCCL_ERROR_INVALID_USAGE: {rule}")


def _id_type():
    return bytes if sys.modules["cupy"].__version__ >= "14" else tuple


def get_unique_id():
    raw = os.urandom(128)
    return raw if _id_type() is bytes else tuple(memoryview(raw).cast("b"))


def get_version():
    return 23007


def groupStart():
    _require(getattr(_group, "transfers", None) is None, "this double nests no groups")
    _group.transfers = []


def groupEnd():
    transfers, _group.transfers = getattr(_group, "transfers", None), None
    _require(transfers is not None, "groupEnd needs a groupStart")
    if transfers:
        _require(len({each[:2] for each in transfers}) == 1, "one communicator and one stream")
        transfers[0][0]._transfer(transfers[0][1], [each[2] for each in transfers])


def _fold(rows, datatype, op):
    dtype = _DTYPES[datatype]
    terms = [torch.frombuffer(bytearray(row), dtype=dtype) for row in rows]
    if dtype in (torch.uint32, torch.uint64):
        terms = [term.long() for term in terms]
    if op == NCCL_AVG:
        terms = [term * (1 / len(terms)) for term in terms]
    return functools.reduce(_COMBINE[op], terms).to(dtype).view(torch.uint8).numpy().tobytes()


def _write(pointer, data):
    ctypes.memmove(pointer, data, len(data))


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        _require(type(commId) is _id_type() and len(commId) == 128, "an id from get_unique_id")
        self._size, self._rank, self._device = ndev, rank, cuda.current_device()
        self._wires = Wires(bytes(byte % 256 for byte in commId[:16]).hex(), rank, ndev)
        self._calling, self._last, self._connected = threading.Lock(), None, set()
        self.error = None
        gpus = self._wires.exchange("start", "start", [cuda.current_gpu()] * ndev)
        _require(len(set(gpus)) == ndev, "duplicate GPU detected")
        alive.add(self)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._reduce("allReduce", sendbuf, recvbuf, count, datatype, op, range(self._size), stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        self._reduce(f"reduce to {root}", sendbuf, recvbuf, count, datatype, op, [root], stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        size = recvcount * _DTYPES[datatype].itemsize
        self._check_overlap(sendbuf, size * self._size, recvbuf, size, self._rank * size)
        self._collective(
            ("reduceScatter", recvcount, datatype, op),
            lambda rank: ctypes.string_at(sendbuf + rank * size, size),
            lambda rows: _write(recvbuf, _fold(rows, datatype, op)),
            stream,
            [sendbuf, recvbuf],
        )

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        size = count * _DTYPES[datatype].itemsize
        self._check_overlap(recvbuf, size * self._size, sendbuf, size, self._rank * size)
        self._collective(
            ("allGather", count, datatype),
            lambda rank: ctypes.string_at(sendbuf, size),
            lambda rows: _write(recvbuf, b"".join(rows)),
            stream,
            [sendbuf, recvbuf],
        )

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        size = count * _DTYPES[datatype].itemsize
        self._collective(
            ("broadcast", count, datatype, root),
            lambda rank: ctypes.string_at(sendbuff, size) if self._rank == root else b"",
            lambda rows: _write(recvbuff, rows[root]),
            stream,
            [sendbuff, recvbuff],
        )

    def send(self, sendbuf, count, datatype, peer, stream):
        self._point_to_point(stream, ("send", peer, sendbuf, count, datatype))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._point_to_point(stream, ("recv", peer, recvbuf, count, datatype))

    def check_async_error(self):
        _require(self in alive, "no call after abort or destroy")
        if self.error is not None:
            raise self.error

    def abort(self):
        _require(self in alive, "one abort or destroy")
        _require(not self._calling.locked(), "no abort or destroy during a call")
        alive.remove(self)
        self._wires.close()

    def destroy(self):
        if self._last is not None:
            self._last.wait()
        self.abort()

    def _check_overlap(self, whole, whole_size, part, part_size, offset):
        is_apart = part + part_size <= whole or whole + whole_size <= part
        _require(is_apart or part == whole + offset, "buffers are apart, or exactly in place")

    def _reduce(self, name, sendbuf, recvbuf, count, datatype, op, ranks, stream):
        size = count * _DTYPES[datatype].itemsize
        self._check_overlap(sendbuf, size, recvbuf, size, 0)
        self._collective(
            (name, count, datatype, op),
            lambda rank: ctypes.string_at(sendbuf, size) if rank in ranks else b"",
            lambda rows: self._rank in ranks and _write(recvbuf, _fold(rows, datatype, op)),
            stream,
            [sendbuf, recvbuf],
        )

    def _collective(self, form, part_for, finish, stream, buffers):
        def kernel():
            parts = [part_for(rank) for rank in range(self._size)]
            finish(self._wires.exchange("collective", form, parts))

        with self._call(stream):
            self._launch(stream, kernel, buffers)

    def _point_to_point(self, stream, transfer):
        if getattr(_group, "transfers", None) is not None:
            _group.transfers.append((self, stream, transfer))
        else:
            _require(transfer[1] != self._rank, "a transfer with oneself is in a group")
            self._transfer(stream, [transfer])

    def _transfer(self, stream, transfers):
        wires = self._wires

        def kernel():
            for kind, peer, _, count, datatype in transfers:
                if kind == "recv":
                    wires.put(peer, "ready", (count, datatype), None)
            for kind, peer, pointer, count, datatype in transfers:
                if kind == "send":
                    wires.take(peer, "ready", (count, datatype))
                    size = count * _DTYPES[datatype].itemsize
                    wires.put(peer, "data", None, ctypes.string_at(pointer, size))
            for kind, peer, pointer, _, _ in transfers:
                if kind == "recv":
                    _write(pointer, wires.take(peer, "data", None))

        with self._call(stream):
            new = {transfer[:2] for transfer in transfers} - self._connected
            for kind, peer in new:
                wires.put(peer, f"connect {kind}", None, None)
            for kind, peer in new:
                wires.take(peer, "connect send" if kind == "recv" else "connect recv", None)
            self._connected |= new
            self._launch(stream, kernel, [transfer[2] for transfer in transfers])

    @contextlib.contextmanager
    def _call(self, stream):
        _require(self in alive, "no call after abort or destroy")
        _require(cuda.streams[stream].index == self._device, "a stream of the same device")
        _require(self._calling.acquire(blocking=False), "one thread at a time")
        try:
            yield
        except Aborted:
            raise NcclError("NCCL_ERROR_INTERNAL_ERROR") from None
        finally:
            self._calling.release()

    def _launch(self, pointer, kernel, buffers):
        stream, before, done = cuda.streams[pointer], self._last, threading.Event()
        if not stream._is_capturing():
            self._last = done
        memories = [cuda.Memory(buffer, stream) for buffer in buffers]

        def run():
            try:
                if before is not None:
                    before.wait()
                kernel()
                if any(memory.may_be_reused() for memory in memories):
                    violations.append("a kernel used memory that was freed")
            except Aborted:
                pass  # the stream goes on, and the buffers hold whatever they hold
            except ValueError as mismatch:
                violations.append(str(mismatch))
                self._wires.closed.wait()
            finally:
                done.set()

        stream.enqueue(run)


@contextlib.contextmanager
def installed(version):
    cupy, cupy_cuda = types.ModuleType("cupy"), types.ModuleType("cupy.cuda")
    cupy.__version__, cupy.cuda, cupy_cuda.nccl = version, cupy_cuda, sys.modules[__name__]
    cupy_cuda.driver = types.SimpleNamespace(get_build_version=lambda: 13020)
    with pytest.MonkeyPatch.context() as patch:
        for module in (cupy, cupy_cuda):
            patch.setitem(sys.modules, module.__name__, module)
        violations.clear()
        try:
            yield
        finally:
            eventually(lambda: not alive)
        assert not violations
