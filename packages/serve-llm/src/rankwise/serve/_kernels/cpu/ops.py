"""The ops as native kernels. Calling one records it on a tape; `native/ops.h` has the layouts."""

import functools
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import GROUP, PANEL
from rankwise.serve._kernels.cpu.matrices import INTEGER, TYPES, PackedMatrix, Packer, padded
from rankwise.serve._kernels.cpu.tape import Kind, Tape
from rankwise.serve._kernels.memory import Arena, reserve
from rankwise.serve._kernels.ops import Attention, Forward, KvCache, Norm, Ops, Program, Storage
from rankwise.serve._kernels.quantized import Weight, touched
from rankwise.serve._step import BLOCK_TOKENS, Chunk

assert BLOCK_TOKENS == PANEL


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this machine can run, best first."""
    return tuple(filter(_native.can_run, ("avx512_vnni", "avx512", "avx2", "neon", "portable")))


class NativeOps(Ops):
    def __init__(
        self,
        storage: Storage,
        tensor_group: Communicator | None,
        threads: int,
        instruction_set: str | None = None,
    ) -> None:
        super().__init__(storage, tensor_group)
        self._threads = threads
        self._machine = _native.open_machine(instruction_set or instruction_sets()[0], threads)
        self._arena = Arena()
        self._rewritten: deque[Tensor] = deque()  # for the next matrix, in place of new memory
        self._tape = Tape(0)
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def stacked_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> PackedMatrix:
        return self._packer().stacked(weights, None if bias is None else self.vector(bias))

    def gated_matrix(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None
    ) -> PackedMatrix:
        return self._packer().gated(gate, up, biases and [self.vector(each) for each in biases])

    def rewrite(self, held: object, load: Callable[[], object]) -> None:
        if isinstance(held, PackedMatrix):
            self._rewritten = deque(held.memory)
            load()
        else:
            super().rewrite(held, load)

    def _packer(self) -> Packer:
        def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            taken = self._rewritten.popleft() if self._rewritten else self._arena.take(shape, dtype)
            assert (taken.shape, taken.dtype) == (tuple(shape), dtype)
            return taken

        dtype = None if self.storage.keeps_floats else self.storage.weights
        return Packer(allocate, dtype, self._threads)

    def cache(self, attention: Attention) -> KvCache:
        heads, rotations = attention.heads, attention.rotations
        keys, values = (
            reserve((self.storage.blocks, heads.kv, size, PANEL), self.storage.cache)
            for size in (heads.size, padded(heads.size))
        )
        assert rotations is None or rotations.shape == (attention.positions, heads.size)
        return KvCache(attention, keys, values)

    def compile(self, forward: Forward, width: int, max_rows: int) -> Program:
        self._tape, self._buffers = (tape := Tape(max_rows)), {}
        source = self._buffer("residual", width)
        result = forward(source)

        def run(chunks: Sequence[Chunk], rows: Tensor | None) -> Tensor:
            count = sum(len(chunk.tokens) for chunk in chunks) if rows is None else len(rows)
            if rows is not None:
                source[:count] = rows
            tape.replay(self._machine, self.tensor_group, chunks, count)
            return result[:count]

        return run

    def embed(self, table: PackedMatrix, first_token: int) -> Tensor:
        output = self._buffer("residual", table.inputs)
        self._record_matmul(Kind.EMBED, None, output, table, first_token)
        return self._sum_over_ranks(output)

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        assert table.shape[1] == x.shape[1]
        self._tape.limit_to(len(table), self.storage.blocks)
        self._tape.record(Kind.ADD_POSITIONS, None, x, table, None, x.shape[1])
        return x

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        assert norm.weight.shape == x.shape[1:]
        kind = Kind.NORM if norm.bias is None else Kind.LAYER_NORM
        output = self._buffer(Kind.NORM, x.shape[1])
        self._tape.record(kind, x, output, norm.weight, norm.bias, x.shape[1], float(norm.epsilon))
        return output

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        output = self._buffer(Kind.LINEAR, matrix.outputs)
        return self._record_matmul(Kind.LINEAR, x, output, matrix)

    def gated_linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return self._record_matmul(Kind.GATED, x, self._buffer(Kind.GATED, matrix.outputs), matrix)

    def gelu_linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return self._record_matmul(Kind.GELU, x, self._buffer(Kind.GELU, matrix.outputs), matrix)

    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        attention = cache.attention
        heads, positions, norms = attention.heads, attention.positions, attention.head_norms
        assert qkv.shape[1] == (heads.queries + 2 * heads.kv) * heads.size
        self._tape.limit_to(positions, self.storage.blocks)
        output = self._buffer(Kind.ATTENTION, heads.queries * heads.size)
        # Each row of a task has a query, a mix of values, and scores with a panel to spare.
        floats = _native.ATTENTION_ROWS * (2 * padded(heads.size) + padded(positions) + PANEL)
        scratch = self._buffer("scratch", floats, rows=self._threads)
        for kind in (Kind.ROTARY, Kind.ATTENTION):
            self._tape.record(
                kind,
                *(qkv, output, cache.keys, cache.values, attention.rotations, scratch, floats),
                *(TYPES[self.storage.cache], heads.queries, heads.kv, heads.size),
                *(heads.group, heads.skipped, attention.window),
                *((norms[0].weight, norms[1].weight, float(norms[0].epsilon)) if norms else ()),
            )
        return output

    def add_linear(self, residual: Tensor, x: Tensor, matrix: PackedMatrix, block: int) -> Tensor:
        assert residual.shape[1] == matrix.outputs
        exact = self._buffer(Kind.EXACT_LINEAR, matrix.outputs, torch.float64)
        self._record_matmul(Kind.EXACT_LINEAR, x, exact, matrix, block)
        self._sum_over_ranks(exact)
        (segment,) = matrix.segments
        self._tape.record(Kind.ADD_EXACT, exact, residual, None, segment.bias, matrix.outputs)
        return residual

    def _record_matmul(
        self, kind: Kind, x: Tensor | None, output: Tensor, matrix: PackedMatrix, block: int = 0
    ) -> Tensor:
        assert x is None or (x.shape[1] == matrix.inputs and x is not output)
        done = 0
        for each in matrix.segments:
            activations = None
            if each.type == INTEGER and x is not None:
                activations = self._activations(each.first, matrix.inputs, block or matrix.inputs)
            self._tape.record(
                kind,
                *(x, output.view(-1)[done:], each.panels, each.bias, each.type),
                *(matrix.inputs, each.outputs, output.shape[1], block, each.first),
                *(each.scales, each.span, activations, *each.integers),
            )
            done += each.outputs
        return output

    def _activations(self, first: int, depth: int, block: int) -> Tensor:
        inputs = range(first, first + depth)
        groups = sum(len(touched(inputs[at : at + block], GROUP)) for at in range(0, depth, block))
        return self._buffer("activations", groups * _native.ACTIVATIONS_BYTES, torch.uint8)

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.tensor_group is not None:
            self._tape.record_allreduce(x)
        return x

    def _buffer(
        self, role: object, width: int, dtype: torch.dtype = torch.float32, rows: int = 0
    ) -> Tensor:
        """All layers use the same few buffers, which therefore stay in cache."""
        if (role, width) not in self._buffers:
            self._buffers[role, width] = reserve((rows or self._tape.max_rows, width), dtype)
        return self._buffers[role, width]
