"""The ops as native kernels. Calling one records it on a tape; `native/ops.h` has the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.comm import Communicator
from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import PANEL
from rankwise.serve._kernels.memory import Arena, reserve
from rankwise.serve._kernels.ops import Forward, Heads, Ops, Program, Storage
from rankwise.serve._kernels.tape import Kind, Tape
from rankwise.serve._step import BLOCK_TOKENS, Chunk

assert BLOCK_TOKENS == PANEL

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def instruction_sets() -> list[str]:
    """Those that this machine can run, best first."""
    return [name for name in ("avx512", "avx2", "portable") if _native.can_run(name)]


@dataclass(frozen=True)
class _Matrix:
    panels: Tensor  # [outputs / PANEL, inputs, PANEL]
    bias: Tensor | None
    outputs: int

    @property
    def inputs(self) -> int:
        return self.panels.shape[1]


@dataclass(frozen=True)
class _Cache:
    heads: Heads
    rotations: Tensor
    keys: Tensor
    values: Tensor


def _padded(size: int, step: int = PANEL) -> int:
    return size + -size % step


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Half a panel of the one's rows, then of the other's, so that one tile finishes both."""
    half = PANEL // 2
    padding = (0, 0) * (gate.dim() - 1) + (0, -len(gate) % half)
    halves = [functional.pad(rows, padding) for rows in (gate, up)]
    return torch.stack([h.unflatten(0, (len(h) // half, half)) for h in halves], 1).flatten(0, 2)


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
        self._tape = Tape(0)
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> _Matrix:
        outputs, inputs = weight.shape
        panels = self._arena.take((_padded(outputs) // PANEL, inputs, PANEL), self.storage.weights)
        whole, rest = divmod(outputs, PANEL)
        panels[:whole] = weight[: whole * PANEL].unflatten(0, (whole, PANEL)).transpose(1, 2)
        if rest:
            panels[whole, :, :rest] = weight[-rest:].T
        if bias is not None:
            bias = functional.pad(self.vector(bias), (0, -outputs % PANEL))
        return _Matrix(panels, bias, outputs)

    def gated_matrix(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None
    ) -> _Matrix:
        both = self.matrix(_interleave(gate, up), _interleave(*biases) if biases else None)
        return _Matrix(both.panels, both.bias, len(gate))

    def cache(self, heads: Heads, rotations: Tensor) -> _Cache:
        keys, values = (
            reserve((self.storage.blocks, heads.kv, size, PANEL), self.storage.cache)
            for size in (heads.size, _padded(heads.size))
        )
        assert (rotations.shape[1], rotations.dtype) == (heads.size, torch.float32)
        return _Cache(heads, rotations, keys, values)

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
        self._sum_over_ranks(output)
        return output

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        assert weight.shape == x.shape[1:]
        output = self._buffer(Kind.NORM, len(weight))
        self._tape.record(Kind.NORM, x, output, weight, len(weight), float(epsilon))
        return output

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        return self._record_matmul(
            Kind.LINEAR, x, self._buffer(Kind.LINEAR, matrix.outputs), matrix
        )

    def gated_linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        return self._record_matmul(Kind.GATED, x, self._buffer(Kind.GATED, matrix.outputs), matrix)

    def attention(self, qkv: Tensor, cache: _Cache) -> Tensor:
        heads, positions = cache.heads, len(cache.rotations)
        assert qkv.shape[1] == (heads.queries + 2 * heads.kv) * heads.size
        self._tape.max_positions, self._tape.cache_blocks = positions, self.storage.blocks
        output = self._buffer(Kind.ATTENTION, heads.queries * heads.size)
        # Each row of a task has a query, a mix of values, and scores with a panel to spare.
        floats = _native.ATTENTION_ROWS * (2 * _padded(heads.size) + _padded(positions) + PANEL)
        scratch = self._buffer("scratch", floats, rows=self._threads)
        for kind in (Kind.ROTARY, Kind.ATTENTION):
            self._tape.record(
                kind,
                *(qkv, output, cache.keys, cache.values, cache.rotations, scratch, floats),
                *(_TYPES[self.storage.cache], heads.queries, heads.kv, heads.size),
                *(heads.group, heads.skipped),
            )
        return output

    def add_linear(self, residual: Tensor, x: Tensor, matrix: _Matrix, block: int) -> Tensor:
        assert residual.shape[1] == matrix.outputs
        exact = self._buffer(Kind.EXACT_LINEAR, matrix.outputs, torch.float64)
        self._record_matmul(Kind.EXACT_LINEAR, x, exact, matrix, block)
        self._sum_over_ranks(exact)
        self._tape.record(Kind.ADD_EXACT, exact, residual, matrix.bias, matrix.outputs)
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

    def _sum_over_ranks(self, buffer: Tensor) -> None:
        if self.tensor_group is not None:
            self._tape.record_allreduce(buffer)

    def _buffer(
        self, role: object, width: int, dtype: torch.dtype = torch.float32, rows: int = 0
    ) -> Tensor:
        """All layers use the same few buffers, which therefore stay in cache."""
        if (role, width) not in self._buffers:
            self._buffers[role, width] = reserve((rows or self._tape.max_rows, width), dtype)
        return self._buffers[role, width]
