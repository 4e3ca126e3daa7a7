"""Collectives over a Gloo process group of our own.

Gloo only carries bytes. The arithmetic is the `shm` backend's, so both give the same bits.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm import _native
from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call, PeerSlice
from rankwise.comm.runtime.rendezvous import as_timedelta, store_host
from rankwise.comm.runtime.tensors import flat, flat_bytes, memory_of

# Large tensors move in pieces, which bounds scratch memory and lets deadlines see progress.
PIECE_BYTES = 4 * 1024 * 1024
# Below this, one exchange of whole tensors beats two exchanges of parts.
_SMALL_BYTES = 32 * 1024
_COLLECTIVE_TAG, _POINT_TO_POINT_TAG, _UNUSED_TAG = range(3)
# Gloo's timeouts ignore progress, and count suspensions. GuardedTransport keeps the deadline.
_NO_TIMEOUT = as_timedelta(math.inf)


def pieces(count: int, element_bytes: int) -> Iterator[slice]:
    step = max(1, PIECE_BYTES // element_bytes)
    return (slice(start, min(count, start + step)) for start in range(0, count, step))


class GlooGroup:
    def __init__(self, store: dist.Store, rank: int, size: int, ip: str, timeout: float) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # By address, because the hostname may not resolve.
        options._devices = [gloo.create_device(hostname=ip)]
        options._threads = 1
        # Only for connecting. Our deadline passes first; this one ends the abandoned thread.
        options._timeout = as_timedelta(2 * timeout + 10)
        # Gloo's wait for a missing rank would block every other user of the store's connection.
        if store_host(store):
            store = store.clone()  # type: ignore[attr-defined]
        self._gloo = gloo(store, rank, size, options)
        self.rank, self.size = rank, size
        self._peers = [peer for peer in range(size) if peer != rank]
        self._scratch = torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu")
        self.progress = 0

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        send, recv = flat(send), flat(recv)
        if call.kind == calls.ALLTOALL:
            assert slices is not None
            self.alltoall(send, recv, slices)
        elif call.kind == calls.ALLGATHER:
            self.allgather(send, recv.view(self.size, call.count).unbind())
        elif call.kind == calls.BROADCAST:
            self.broadcast(recv, call.root)
        elif call.kind == calls.REDUCESCATTER:
            self._reduce_parts(call, dict(enumerate(send.view(self.size, call.count))), recv)
        elif call.kind == calls.REDUCE:
            self._reduce_parts(call, {call.root: send}, recv)
        elif call.kind == calls.ALLREDUCE:
            self.allreduce(call, send, recv)

    def allreduce(self, call: Call, send: Tensor, recv: Tensor) -> None:
        if self.size == 2 or send.nbytes <= _SMALL_BYTES:
            self._reduce_parts(call, dict.fromkeys(range(self.size), send), recv)
            return
        results = recv.tensor_split(self.size)
        self._reduce_parts(call, dict(enumerate(send.tensor_split(self.size))), results[self.rank])
        self.allgather(results[self.rank], results)

    def _reduce_parts(self, call: Call, parts: Mapping[int, Tensor], result: Tensor) -> None:
        """Each rank in `parts` gets the reduction of what all ranks hold for it."""
        own = parts.get(self.rank)
        longest = max(map(len, parts.values()))
        for piece in pieces(longest, result.element_size() * self.size):
            outgoing = {peer: part[piece] for peer, part in parts.items() if peer != self.rank}
            if own is None:
                self._exchange(outgoing, {})
                continue
            shape = (len(self._peers), len(own[piece]))
            rows = self._scratch.view(own.dtype)[: math.prod(shape)].view(shape)
            incoming = dict(zip(self._peers, rows, strict=True))
            self._exchange(outgoing, incoming)
            sources = [incoming.get(rank, own[piece]).data_ptr() for rank in range(self.size)]
            _native.reduce(result[piece].data_ptr(), sources, len(own[piece]), call.dtype, call.op)

    def allgather(self, send: Tensor, parts: Sequence[Tensor]) -> None:
        """The parts may differ in size."""
        self._exchange(
            dict.fromkeys(self._peers, send), {peer: parts[peer] for peer in self._peers}
        )
        _copy(parts[self.rank], send)

    def broadcast(self, buffer: Tensor, root: int) -> None:
        data, options = flat_bytes(buffer), dist.BroadcastOptions()
        options.rootRank, options.timeout = root, _NO_TIMEOUT
        for piece in pieces(len(data), 1):
            self._gloo.broadcast([data[piece]], options).wait()
            self.progress += 1

    def alltoall(self, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice]) -> None:
        source, target = flat_bytes(send), flat_bytes(recv)
        outgoing, incoming = {}, {}
        for peer, part in enumerate(slices):
            outgoing[peer] = source.narrow(0, part.send_offset, part.send_size)
            incoming[peer] = target.narrow(0, part.recv_offset, part.recv_size)
        _copy(incoming.pop(self.rank), outgoing.pop(self.rank))
        self._exchange(outgoing, incoming)

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        self._exchange({peer: tensor}, {}, _POINT_TO_POINT_TAG)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        self._exchange({}, {peer: tensor}, _POINT_TO_POINT_TAG)

    def _exchange(
        self,
        outgoing: Mapping[int, Tensor],
        incoming: Mapping[int, Tensor],
        tag: int = _COLLECTIVE_TAG,
    ) -> None:
        transfers = [
            (start, peer, flat_bytes(tensor))
            for start, tensors in ((self._gloo.recv, incoming), (self._gloo.send, outgoing))
            for peer, tensor in tensors.items()
        ]
        for offset in range(0, max((len(data) for *_, data in transfers), default=0), PIECE_BYTES):
            for work in [
                start([data[offset : offset + PIECE_BYTES]], peer, tag)
                for start, peer, data in transfers
                if offset < len(data)
            ]:
                work.wait(_NO_TIMEOUT)
            self.progress += 1

    def close(self, aborted: bool) -> None:
        # Gloo has no abort, but a wait that times out closes every connection, which ends all other
        # waits. A wait that ended later, while Python exits, would crash the process.
        for peer in self._peers if aborted else ():
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([self._scratch[:1]], peer, _UNUSED_TAG).wait(as_timedelta(0.001))
        del self._gloo


def _copy(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        memory_of(target)[:] = memory_of(source)
