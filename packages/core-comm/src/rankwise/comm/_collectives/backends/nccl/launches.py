"""Our calls as NCCL's, queued on a stream. All but reductions move plain bytes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.backends.nccl.arithmetic import reduction
from rankwise.comm._collectives.backends.nccl.handle import Handle
from rankwise.comm._collectives.calls import Call, Share
from rankwise.comm.runtime.platform import Gpu
from rankwise.comm.runtime.tensors import flat


class Launcher:
    """Each method uses torch's current stream."""

    def __init__(self, nccl: Any, gpu: Gpu, rank: int, world_size: int) -> None:
        self._nccl, self._gpu, self._rank, self._world_size = nccl, gpu, rank, world_size
        self._byte = nccl.NCCL_UINT8

    def collective(
        self, handle: Handle, call: Call, send: Tensor, recv: Tensor, shares: Sequence[Share] | None
    ) -> None:
        source, target, stream = send.data_ptr(), recv.data_ptr(), self._stream()
        if call.kind == calls.ALLGATHER:
            with handle.calling() as comm:
                comm.allGather(source, target, send.nbytes, self._byte, stream)
        elif call.kind == calls.BROADCAST:
            with handle.calling() as comm:
                comm.broadcast(source, target, send.nbytes, self._byte, call.root, stream)
        elif shares is not None:
            self._alltoall(handle, send, recv, shares, stream)
        else:
            self._reduce(handle, call, send, recv, stream)

    def send(self, handle: Handle, tensor: Tensor, peer: int) -> None:
        with handle.calling() as comm:
            comm.send(tensor.data_ptr(), tensor.nbytes, self._byte, peer, self._stream())

    def recv(self, handle: Handle, tensor: Tensor, peer: int) -> None:
        with handle.calling() as comm:
            comm.recv(tensor.data_ptr(), tensor.nbytes, self._byte, peer, self._stream())

    def _stream(self) -> int:
        return self._gpu.stream().cuda_stream

    def _reduce(self, handle: Handle, call: Call, send: Tensor, recv: Tensor, stream: int) -> None:
        plan = reduction(send.dtype, call.op, self._world_size)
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
        self, handle: Handle, send: Tensor, recv: Tensor, shares: Sequence[Share], stream: int
    ) -> None:
        source, target = send.data_ptr(), recv.data_ptr()
        with handle.calling() as comm, contextlib.ExitStack() as group:
            self._nccl.groupStart()
            group.callback(self._nccl.groupEnd)
            for peer, share in enumerate(shares):
                if share.send_size:
                    comm.send(source + share.send_offset, share.send_size, self._byte, peer, stream)
                if share.recv_size:
                    comm.recv(target + share.recv_offset, share.recv_size, self._byte, peer, stream)
