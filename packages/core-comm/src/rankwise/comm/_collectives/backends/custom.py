"""Calls a user's own Communicator, with positional arguments and only those that it needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call, PeerSlice, ReduceOp
from rankwise.comm._collectives.communicator import Communicator


class CustomBackend:
    progress = 0

    def __init__(self, backend: Communicator) -> None:
        if not isinstance(backend, Communicator):
            raise TypeError(f"a backend factory must return a Communicator, not {backend!r}")
        self.backend = backend

    @torch.inference_mode()  # so that it can write to any tensor
    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        backend, op = self.backend, ReduceOp(call.op)
        if call.kind == calls.ALLREDUCE:
            backend.allreduce(send, recv, op)
        elif call.kind == calls.REDUCESCATTER:
            backend.reducescatter(send, recv, op)
        elif call.kind == calls.REDUCE:
            backend.reduce(recv, call.root, op)
        elif call.kind == calls.ALLGATHER:
            backend.allgather(send, recv)
        elif call.kind == calls.BROADCAST:
            backend.broadcast(recv, call.root)
        elif slices is not None:
            size = send.element_size()
            sent = [part.send_size // size for part in slices]
            expected = [part.recv_size // size for part in slices]
            backend.alltoall(send.view(-1), recv.view(-1), sent, expected)
        elif type(backend).barrier is not Communicator.barrier:
            backend.barrier()  # otherwise comparing the calls was the barrier

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        self.backend.send(tensor, peer)

    @torch.inference_mode()
    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        received = self.backend.recv(tuple(tensor.shape), tensor.dtype, peer, lambda *_: tensor)
        if received is not tensor:
            assert isinstance(received, Tensor)
            tensor.copy_(received)

    def close(self, aborted: bool) -> None:
        if aborted:
            self.backend.abort()
        self.backend.destroy()
