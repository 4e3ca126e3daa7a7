"""The ops as native kernels. Calling one records it on a tape; `native/ops.h` has the layouts."""

import functools
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import GROUP, PANEL
from rankwise.serve._kernels.cpu.adapters import PackedAdapters
from rankwise.serve._kernels.cpu.matrices import (
    INTEGER,
    TYPES,
    MatrixSegment,
    PackedExperts,
    PackedMatrix,
    Packer,
    padded,
)
from rankwise.serve._kernels.cpu.tape import Kind, Tape, as_tensor
from rankwise.serve._kernels.memory import Arena, reserve
from rankwise.serve._kernels.ops import (
    PLAIN,
    Activation,
    Attention,
    Branch,
    Forward,
    Heads,
    KvCache,
    Mixture,
    Norm,
    Ops,
    Program,
    Storage,
)
from rankwise.serve._kernels.quantized import Weight, touched
from rankwise.serve._step import BLOCK_TOKENS, Chunk

assert BLOCK_TOKENS == PANEL

# As in `native/ops.h`.
_ACTIVATIONS = {"silu": 0, "gelu": 1}
_GATINGS = {"softmax": 0, "softmax_of_chosen": 1, "sigmoid": 2}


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
        self._tape = Tape(0, storage, None)
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def stacked_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> PackedMatrix:
        return self._packer().stacked(weights, None if bias is None else self.vector(bias))

    def gated_matrix(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None
    ) -> PackedMatrix:
        return self._packer().gated(gate, up, biases and [self.vector(each) for each in biases])

    def expert_matrices(
        self, count: int, read: Callable[[int], tuple[Weight, Weight, Weight]]
    ) -> PackedExperts:
        return self._packer().experts([read(index) for index in range(count)])

    def adapter_slots(self, inputs: int, outputs: Sequence[int]) -> PackedAdapters:
        return PackedAdapters(self.storage, inputs, outputs)

    def write_adapter(
        self, slots: PackedAdapters, slot: int, parts: Sequence[LowRank | None]
    ) -> None:
        slots.write(slot, parts)

    def rewrite(self, held: object, load: Callable[[], object]) -> None:
        if isinstance(held, PackedMatrix | PackedExperts):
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
        heads, blocks = attention.heads, self.storage.blocks_of(attention)
        keys, values = (
            reserve((blocks, heads.kv, size, PANEL), self.storage.cache)
            for size in (heads.size, padded(heads.size))
        )
        if (table := attention.rotations) is not None:
            assert len(table) == attention.positions
            assert table.shape[1] <= heads.size
            assert attention.long_rotations is None or attention.long_rotations.shape == table.shape
        return KvCache(attention, keys, values, self.storage.has_window_blocks(attention))

    def compile(self, forward: Forward, width: int, max_rows: int) -> Program:
        self._tape, self._buffers = (tape := Tape(max_rows, self.storage, self.tensor_group)), {}
        source = self._buffer("residual", width)
        result = forward(source)

        def run(chunks: Sequence[Chunk], rows: Tensor | None) -> Tensor:
            count = sum(len(chunk.tokens) for chunk in chunks) if rows is None else len(rows)
            if rows is not None:
                source[:count] = rows
            tape.replay(self._machine, chunks, count)
            return result[:count]

        return run

    def embed(self, table: PackedMatrix, first_token: int) -> Tensor:
        output = self._buffer("residual", table.inputs)
        self._record_matmul(Kind.EMBED, None, output, table, first_token)
        return self._sum_over_ranks(output)

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        assert table.shape[1] == x.shape[1]
        self._tape.limit_to(len(table))
        self._tape.record(Kind.ADD_POSITIONS, None, x, table, None, x.shape[1])
        return x

    def scale(self, x: Tensor, multiplier: float, cap: float | None = None) -> Tensor:
        fields = (x, x, None, None, x.shape[1], None, float(multiplier), float(cap or 0))
        self._tape.record(Kind.SCALE, *fields)
        return x

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        assert norm.weight.shape == x.shape[1:]
        kind = Kind.NORM if norm.bias is None else Kind.LAYER_NORM
        output = self._buffer(Kind.NORM, x.shape[1])
        self._tape.record(kind, x, output, norm.weight, norm.bias, x.shape[1], float(norm.epsilon))
        return output

    def norm_across_heads(self, qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm]) -> Tensor:
        assert qkv.shape[1] == (heads.queries + 2 * heads.kv) * heads.size
        assert [len(norm.weight) // heads.size for norm in norms] == [heads.queries, heads.kv]
        assert heads.first + heads.queries <= heads.total
        squares = self._buffer(Kind.SQUARE_HEADS, heads.total + heads.total // heads.group)
        fields = (
            *(qkv, squares, norms[0].weight, norms[1].weight, heads.queries, heads.kv, heads.size),
            *(heads.group, heads.first, heads.total, float(norms[0].epsilon)),
        )
        self._tape.record(Kind.SQUARE_HEADS, *fields)
        self._sum_over_ranks(squares)
        self._tape.record(Kind.NORM_ACROSS_HEADS, *fields)
        return qkv

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        output = self._buffer(Kind.LINEAR, matrix.outputs)
        return self._record_matmul(Kind.LINEAR, x, output, matrix)

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        output = self._buffer(Kind.ACTIVATE, x.shape[1] // (1 + is_gated))
        self._tape.record(
            Kind.ACTIVATE, x, output, output.shape[1], _ACTIVATIONS[activation], is_gated
        )
        return output

    def gated_linear(
        self, x: Tensor, matrix: PackedMatrix, activation: Activation = "silu"
    ) -> Tensor:
        output = self._buffer(Kind.GATED, matrix.outputs)
        return self._record_matmul(Kind.GATED, x, output, matrix, activation=activation)

    def activated_linear(
        self, x: Tensor, matrix: PackedMatrix, activation: Activation = "gelu"
    ) -> Tensor:
        output = self._buffer(Kind.ACTIVATED, matrix.outputs)
        return self._record_matmul(Kind.ACTIVATED, x, output, matrix, activation=activation)

    def add_adapters(self, outputs: Tensor, x: Tensor, slots: PackedAdapters) -> Tensor:
        assert outputs.shape[1] == sum(slots.outputs)
        for kind in (Kind.SHRINK, Kind.EXPAND):
            self._record_adapters(kind, x, outputs, slots)
        return outputs

    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        attention = cache.attention
        heads, positions, norms = attention.heads, attention.positions, attention.head_norms
        assert qkv.shape[1] == (heads.queries + 2 * heads.kv) * heads.size
        self._tape.limit_to(positions)
        self._tape.uses_window_blocks |= cache.has_window_blocks
        output = self._buffer(Kind.ATTENTION, heads.queries * heads.size)
        # Each row of a task has a query, a mix of values, and scores with a panel to spare.
        floats = _native.ATTENTION_ROWS * (2 * padded(heads.size) + padded(positions) + PANEL)
        scratch = self._buffer("scratch", floats, rows=self._threads)
        rotated = 0 if attention.rotations is None else attention.rotations.shape[1]
        for kind in (Kind.ROTARY, Kind.ATTENTION):
            self._tape.record(
                kind,
                *(qkv, output, cache.keys, cache.values),
                *(attention.rotations, attention.long_rotations, rotated, scratch, floats),
                *(TYPES[self.storage.cache], heads.queries, heads.kv, heads.size),
                *(heads.group, heads.skipped, attention.window, cache.has_window_blocks),
                *(float(attention.scale), float(attention.cap or 0)),
                *((norms[0].weight, norms[1].weight, float(norms[0].epsilon)) if norms else ()),
            )
        return output

    def add_linear(
        self,
        residual: Tensor,
        x: Tensor,
        matrix: PackedMatrix,
        block: int,
        branch: Branch = PLAIN,
        adapters: PackedAdapters | None = None,
    ) -> Tensor:
        assert residual.shape[1] == matrix.outputs
        # An adapter's few inner sums travel in the same all-reduce, and are expanded after it.
        width = matrix.outputs + (self.storage.adapter_rank if adapters else 0)
        exact = self._buffer(Kind.EXACT_LINEAR, width, torch.float64)
        self._record_matmul(Kind.EXACT_LINEAR, x, exact, matrix, block)
        if adapters:
            assert list(adapters.outputs) == [matrix.outputs]
            self._record_adapters(Kind.SHRINK, x, exact, adapters, block)
        self._sum_over_ranks(exact)
        if adapters:
            self._record_adapters(Kind.EXPAND, x, exact, adapters, block)
        (segment,) = matrix.segments
        return self._add_exact(residual, exact, segment.bias, branch)

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        mixtures: Sequence[Mixture],
        activation: Activation,
        block: int,
        branch: Branch = PLAIN,
    ) -> Tensor:
        assert residual.shape == x.shape
        exact = self._buffer(Kind.EXACT_LINEAR, x.shape[1], torch.float64)
        for index, mixture in enumerate(mixtures):
            self._record_experts(x, exact, mixture, activation, block, adds=index > 0)
        return self._add_exact(residual, self._sum_over_ranks(exact), None, branch)

    def _add_exact(
        self, residual: Tensor, exact: Tensor, bias: Tensor | None, branch: Branch
    ) -> Tensor:
        width, norm = residual.shape[1], branch.norm
        assert norm is None or (norm.weight.shape == (width,) and norm.bias is None)
        weight, epsilon = (norm.weight, float(norm.epsilon)) if norm else (None, None)
        self._tape.record(
            Kind.ADD_EXACT,
            *(exact, residual, weight, bias, width, epsilon),
            *(float(branch.multiplier), None, exact.shape[1]),
            self._buffer("branch", width, rows=self._threads),
        )
        return residual

    def _record_experts(
        self,
        x: Tensor,
        exact: Tensor,
        mixture: Mixture,
        activation: Activation,
        block: int,
        adds: bool,
    ) -> None:
        width, held, count = x.shape[1], mixture.held, mixture.router.outputs
        assert len(held) == len(mixture.experts.matrices)
        assert 0 < mixture.per_token <= count
        logits = self._buffer("router", count)
        self._record_matmul(Kind.LINEAR, x, logits, mixture.router)
        pairs, matrices = self._tape.max_rows * mixture.per_token, b""
        for gated, down in mixture.experts.matrices:
            gathered = self._buffer("gathered", width, rows=pairs)
            inner = self._buffer("inner", gated.outputs, rows=pairs)
            matrices += self._matmul(Kind.GATED, gathered, inner, gated, activation=activation)
            matrices += self._matmul(Kind.EXACT_LINEAR, inner, exact, down, block)
        self._tape.record(
            Kind.EXPERTS,
            *(x, logits, exact, as_tensor(matrices), width, count, held.start, len(held)),
            *(mixture.per_token, _GATINGS[mixture.gating], adds),
            self._activations(0, width, width, self._tape.max_rows, "rounded rows"),
            *(self._buffer(role, 2, torch.int32, pairs) for role in ("choices", "routes")),
            self._buffer("bands", 3, torch.int32, pairs),
            self._buffer("places", 1, torch.int32, count),
        )

    def _record_adapters(
        self, kind: Kind, x: Tensor, output: Tensor, slots: PackedAdapters, block: int = 0
    ) -> None:
        assert x.shape[1] == slots.inputs
        self._tape.keep(slots)  # which owns what its table points to
        ranks = len(slots.outputs) * self.storage.adapter_rank
        self._tape.record(
            kind,
            *(x, output, slots.table, TYPES[self.storage.weights], slots.inputs),
            *(sum(slots.outputs), output.shape[1], block, self._buffer("shrunk", ranks), ranks),
            self._buffer("bands", 3, torch.int32),
        )

    def _record_matmul(
        self,
        kind: Kind,
        x: Tensor | None,
        output: Tensor,
        matrix: PackedMatrix,
        block: int = 0,
        activation: Activation = "silu",
    ) -> Tensor:
        assert x is None or (x.shape[1] == matrix.inputs and x is not output)
        done = 0
        for each in matrix.segments:
            self._tape.append(self._matmul(kind, x, output, each, block, activation, done))
            done += each.outputs
        return output

    def _matmul(
        self,
        kind: Kind,
        x: Tensor | None,
        output: Tensor,
        segment: MatrixSegment,
        block: int = 0,
        activation: Activation = "silu",
        first_output: int = 0,
    ) -> bytes:
        """Without `x`, it looks up rows that are as wide as `output`."""
        depth, rounded = (output if x is None else x).shape[1], None
        if segment.type == INTEGER and x is not None:
            rounded = self._activations(segment.first, depth, block or depth, len(x))
        return self._tape.op(
            kind,
            *(x, output.view(-1)[first_output:], segment.panels, segment.bias, segment.type),
            *(depth, segment.outputs, output.shape[1], _ACTIVATIONS[activation], block),
            *(segment.first, segment.scales, segment.span, rounded, *segment.integers),
        )

    def _activations(
        self, first: int, depth: int, block: int, rows: int, role: str = "activations"
    ) -> Tensor:
        inputs = range(first, first + depth)
        groups = sum(len(touched(inputs[at : at + block], GROUP)) for at in range(0, depth, block))
        return self._buffer(role, groups * _native.ACTIVATIONS_BYTES, torch.uint8, rows)

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.tensor_group is not None:
            self._tape.record_allreduce(x)
        return x

    def _buffer(
        self, role: object, width: int, dtype: torch.dtype = torch.float32, rows: int = 0
    ) -> Tensor:
        """All layers use the same few buffers, which therefore stay in cache."""
        shape = (rows or self._tape.max_rows, width)
        if (role, shape) not in self._buffers:
            self._buffers[role, shape] = reserve(shape, dtype)
        return self._buffers[role, shape]
