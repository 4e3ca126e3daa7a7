"""Translates our calls into NCCL's, queued on a stream. All but reductions move plain bytes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.backends.nccl.handle import NcclHandle
from rankwise.comm._collectives.backends.nccl.reductions import reduction
from rankwise.comm._collectives.calls import Call, PeerSlice
from rankwise.comm.runtime.platform import Gpu
from rankwise.comm.runtime.tensors import flat


class NcclOps:
    """Each method uses torch's current stream."""

    def __init__(self, nccl: Any, gpu: Gpu, rank: int, world_size: int) -> None:
        self._nccl, self._gpu, self._rank, self._world_size = nccl, gpu, rank, world_size
        self._byte = nccl.NCCL_UINT8

    def collective(
        self,
        handle: NcclHandle,
        call: Call,
        send: Tensor,
        recv: Tensor,
        slices: Sequence[PeerSlice] | None,
    ) -> None:
        if call.kind in (calls.ALLGATHER, calls.BROADCAST):
            buffers = (send.data_ptr(), recv.data_ptr(), send.nbytes, self._byte)
            stream = self._stream()
            with handle.calling() as comm:
                if call.kind == calls.ALLGATHER:
                    comm.allGather(*buffers, stream)
                else:
                    comm.broadcast(*buffers, call.root, stream)
        elif slices is not None:
            self._alltoall(handle, send, recv, slices)
        else:
            self._reduce(handle, call, send, recv)

    def send(self, handle: NcclHandle, tensor: Tensor, peer: int) -> None:
        with handle.calling() as comm:
            comm.send(tensor.data_ptr(), tensor.nbytes, self._byte, peer, self._stream())

    def recv(self, handle: NcclHandle, tensor: Tensor, peer: int) -> None:
        with handle.calling() as comm:
            comm.recv(tensor.data_ptr(), tensor.nbytes, self._byte, peer, self._stream())

    def _stream(self) -> int:
        return self._gpu.stream().cuda_stream

    def _reduce(self, handle: NcclHandle, call: Call, send: Tensor, recv: Tensor) -> None:
        plan, stream = reduction(send.dtype, call.op, self._world_size), self._stream()
        source, target = send, recv
        if plan.dtype is not send.dtype:
            # Made on this stream, so torch reuses its memory only after NCCL's kernel.
            source = plan.pack(flat(send))
            first = self._rank * call.count if call.kind == calls.REDUCESCATTER else 0
            target = source.narrow(0, first, call.count)
        codes = [getattr(self._nccl, name) for name in plan.constants]
        arguments = (source.data_ptr(), target.data_ptr(), call.count, *codes)
        with handle.calling() as comm:
            if call.kind == calls.ALLREDUCE:
                comm.allReduce(*arguments, stream)
            elif call.kind == calls.REDUCESCATTER:
                comm.reduceScatter(*arguments, stream)
            else:
                comm.reduce(*arguments, call.root, stream)
        if target is not recv and call.writes_on(self._rank):
            with torch.inference_mode():  # so that it can write to any tensor
                flat(recv).copy_(plan.unpack(target))

    def _alltoall(
        self, handle: NcclHandle, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice]
    ) -> None:
        source, target, stream = send.data_ptr(), recv.data_ptr(), self._stream()
        with handle.calling() as comm, contextlib.ExitStack() as group:
            self._nccl.groupStart()
            group.callback(self._nccl.groupEnd)
            for peer, part in enumerate(slices):
                if part.send_size:
                    comm.send(source + part.send_offset, part.send_size, self._byte, peer, stream)
                if part.recv_size:
                    comm.recv(target + part.recv_offset, part.recv_size, self._byte, peer, stream)
