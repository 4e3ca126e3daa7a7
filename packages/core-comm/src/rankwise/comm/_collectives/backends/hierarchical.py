"""Shared memory inside each node, and Gloo between nodes.

Each node's first rank is its leader. In reductions, gathers and broadcasts only leaders use the
network, so a byte crosses it once for each node and not once for each rank.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.backends.gloo import GlooGroup, pieces
from rankwise.comm._collectives.backends.shm.group import ShmGroup
from rankwise.comm._collectives.calls import Call, PeerSlice, ReduceOp
from rankwise.comm._collectives.control.watch import Watch
from rankwise.comm.runtime.rendezvous import Rendezvous
from rankwise.comm.runtime.tensors import DTYPE_CODES, flat


class HierarchicalGroup:
    def __init__(self, rendezvous: Rendezvous, memory: memoryview, ip: str, watch: Watch) -> None:
        self._rank, self._size = rendezvous.rank, rendezvous.world_size
        self._nodes = rendezvous.nodes()
        self._node_of = {rank: node for node, ranks in enumerate(self._nodes) for rank in ranks}
        self._node = self._node_of[self._rank]
        self._local_ranks = self._nodes[self._node]
        self._local_steps = 0

        def connect(name: str, rank: int, size: int) -> GlooGroup:
            return GlooGroup(
                dist.PrefixStore(name, rendezvous.store), rank, size, ip, watch.timeout
            )

        # GuardedTransport watches the peers. The local group only has to stop once that gives up.
        self._local = ShmGroup(
            memory,
            self._local_ranks.index(self._rank),
            len(self._local_ranks),
            lambda *_: watch.check_open(),
        )
        self._world = connect("world", self._rank, self._size)
        is_leader = self._rank == self._local_ranks[0]
        self._leaders = connect("leaders", self._node, len(self._nodes)) if is_leader else None

    @property
    def progress(self) -> int:
        return self._local_steps + self._world.progress

    @torch.inference_mode()
    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        send, recv = flat(send), flat(recv)
        if call.kind == calls.ALLTOALL:
            assert slices is not None
            self._local.collective(call, send, recv, [slices[rank] for rank in self._local_ranks])
            remote = {rank: s for rank, s in enumerate(slices) if rank not in self._local_ranks}
            self._world.alltoall(send, recv, remote)
            return
        by_rank = call.kind in (calls.ALLGATHER, calls.REDUCESCATTER)
        for piece in pieces(call.count, send.element_size() * (self._size if by_rank else 1)):
            if call.kind == calls.ALLGATHER:
                self._allgather(send[piece], recv.view(self._size, -1)[:, piece])
            elif call.kind == calls.BROADCAST:
                self._broadcast(recv[piece], call.root)
            elif call.kind == calls.REDUCESCATTER:
                recv[piece] = self._reduced(call, send.view(self._size, -1)[:, piece])[self._rank]
            else:
                result = self._reduced(call, send[piece])
                if call.kind == calls.ALLREDUCE or call.root == self._rank:
                    recv[piece] = result

    def _reduced(self, call: Call, values: Tensor) -> Tensor:
        is_half = values.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if is_half else values.dtype
        total = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        op = ReduceOp.SUM if call.op == ReduceOp.AVG else call.op
        self._in_node(calls.REDUCE, total, total, op)
        if self._leaders:
            step = Call(calls.ALLREDUCE, total.numel(), DTYPE_CODES[dtype], op)
            self._leaders.allreduce(step, flat(total), flat(total))
        self._in_node(calls.BROADCAST, total, total)
        return total.div_(self._size) if call.op == ReduceOp.AVG else total

    def _allgather(self, mine: Tensor, rows: Tensor) -> None:
        by_node = mine.new_empty(self._size, len(mine))
        blocks = by_node.split([len(ranks) for ranks in self._nodes])
        self._in_node(calls.ALLGATHER, mine, blocks[self._node])
        if self._leaders:
            self._leaders.allgather(blocks[self._node], blocks)
        self._in_node(calls.BROADCAST, by_node, by_node)
        for rank, row in zip((r for ranks in self._nodes for r in ranks), by_node, strict=True):
            rows[rank] = row

    def _broadcast(self, buffer: Tensor, root: int) -> None:
        if root in self._local_ranks:
            self._in_node(calls.BROADCAST, buffer, buffer, root=self._local_ranks.index(root))
        if self._leaders:
            self._leaders.broadcast(buffer, self._node_of[root])
        if root not in self._local_ranks:
            self._in_node(calls.BROADCAST, buffer, buffer)

    def _in_node(self, kind: int, send: Tensor, recv: Tensor, op: int = 0, root: int = 0) -> None:
        call = Call(kind, send.numel(), DTYPE_CODES[send.dtype], op, root)
        self._local.collective(call, send, recv, None)
        self._local_steps += 1

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        if peer in self._local_ranks:
            self._local.send(call, tensor, self._local_ranks.index(peer))
        else:
            self._world.send(call, tensor, peer)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        if peer in self._local_ranks:
            self._local.recv(call, tensor, self._local_ranks.index(peer))
        else:
            self._world.recv(call, tensor, peer)

    def close(self, aborted: bool) -> None:
        self._world.close(aborted)
        if self._leaders:
            self._leaders.close(aborted)
