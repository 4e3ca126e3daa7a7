"""The ops as native kernels. Calling one records it on a tape; `native/ops.h` has the layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import PANEL
from rankwise.serve._kernels.cpu.tape import Kind, Tape
from rankwise.serve._kernels.memory import Arena, reserve
from rankwise.serve._kernels.ops import Attention, Forward, KvCache, Norm, Ops, Program, Storage
from rankwise.serve._step import BLOCK_TOKENS, Chunk

assert BLOCK_TOKENS == PANEL

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def instruction_sets() -> list[str]:
    """The instruction sets that this machine can run, best first."""
    return [name for name in ("avx512", "avx2", "portable") if _native.can_run(name)]


@dataclass(frozen=True)
class _Matrix:
    panels: Tensor  # [outputs / PANEL, inputs, PANEL]
    bias: Tensor | None
    outputs: int

    @property
    def inputs(self) -> int:
        return self.panels.shape[1]


def _padded(size: int, step: int = PANEL) -> int:
    return size + -size % step


def _pack(panels: Tensor, weight: Tensor) -> None:
    """Writes the weight's rows along the last dimension of [panel, inputs, width], in place."""
    width = panels.shape[2]
    whole, rest = divmod(len(weight), width)
    panels[:whole] = weight[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
    if rest:
        panels[whole, :, :rest] = weight[-rest:].T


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
        self._rewritten: Tensor | None = None  # panels for the next matrix, in place of new ones
        self._tape = Tape(0)
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> _Matrix:
        return self._side_by_side([weight], None if bias is None else [bias])

    def gated_matrix(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None
    ) -> _Matrix:
        return self._side_by_side([gate, up], biases)

    def rewrite(self, held: object, load: Callable[[], object]) -> None:
        self._rewritten = held.panels if isinstance(held, _Matrix) else None
        super().rewrite(held, load)  # which then has no panels to copy

    def _side_by_side(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None) -> _Matrix:
        """Gives each weight an equal part of every panel, so that one tile computes them all."""
        (outputs, inputs), width = weights[0].shape, PANEL // len(weights)
        count = _padded(outputs, width) // width
        panels, self._rewritten = self._rewritten, None
        if panels is None:
            panels = self._arena.take((count, inputs, PANEL), self.storage.weights)
        for part, weight in zip(panels.split(width, dim=2), weights, strict=True):
            _pack(part, weight)
        if biases is None:
            return _Matrix(panels, None, outputs)
        packed = torch.zeros(count, 1, PANEL)
        for part, bias in zip(packed.split(width, dim=2), biases, strict=True):
            _pack(part, self.vector(bias)[:, None])
        return _Matrix(panels, packed, outputs)

    def cache(self, attention: Attention) -> KvCache:
        heads, rotations = attention.heads, attention.rotations
        keys, values = (
            reserve((self.storage.blocks, heads.kv, size, PANEL), self.storage.cache)
            for size in (heads.size, _padded(heads.size))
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

    def embed(self, table: _Matrix, first_token: int) -> Tensor:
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

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        output = self._buffer(Kind.LINEAR, matrix.outputs)
        return self._record_matmul(Kind.LINEAR, x, output, matrix)

    def gated_linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        return self._record_matmul(Kind.GATED, x, self._buffer(Kind.GATED, matrix.outputs), matrix)

    def gelu_linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        return self._record_matmul(Kind.GELU, x, self._buffer(Kind.GELU, matrix.outputs), matrix)

    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        attention = cache.attention
        heads, positions, norms = attention.heads, attention.positions, attention.head_norms
        assert qkv.shape[1] == (heads.queries + 2 * heads.kv) * heads.size
        self._tape.limit_to(positions, self.storage.blocks)
        output = self._buffer(Kind.ATTENTION, heads.queries * heads.size)
        # Each row of a task has a query, a mix of values, and scores with a panel to spare.
        floats = _native.ATTENTION_ROWS * (2 * _padded(heads.size) + _padded(positions) + PANEL)
        scratch = self._buffer("scratch", floats, rows=self._threads)
        for kind in (Kind.ROTARY, Kind.ATTENTION):
            self._tape.record(
                kind,
                *(qkv, output, cache.keys, cache.values, attention.rotations, scratch, floats),
                *(_TYPES[self.storage.cache], heads.queries, heads.kv, heads.size),
                *(heads.group, heads.skipped, attention.window),
                *((norms[0].weight, norms[1].weight, float(norms[0].epsilon)) if norms else ()),
            )
        return output

    def add_linear(self, residual: Tensor, x: Tensor, matrix: _Matrix, block: int) -> Tensor:
        assert residual.shape[1] == matrix.outputs
        exact = self._buffer(Kind.EXACT_LINEAR, matrix.outputs, torch.float64)
        self._record_matmul(Kind.EXACT_LINEAR, x, exact, matrix, block)
        self._sum_over_ranks(exact)
        self._tape.record(Kind.ADD_EXACT, exact, residual, None, matrix.bias, matrix.outputs)
        return residual

    def _record_matmul(
        self, kind: Kind, x: Tensor | None, output: Tensor, matrix: _Matrix, block: int = 0
    ) -> Tensor:
        assert x is None or (x.shape[1] == matrix.inputs and x is not output)
        self._tape.record(
            kind,
            *(x, output, matrix.panels, matrix.bias, _TYPES[self.storage.weights]),
            *(matrix.inputs, matrix.outputs, block),
        )
        return output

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
