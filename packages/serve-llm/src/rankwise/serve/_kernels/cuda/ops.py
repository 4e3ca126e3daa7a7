"""The ops as cuBLAS products and Triton kernels.

The residual stream and the logits are float32. All else is in the weights' dtype, which is what
tensor cores multiply. Quantised weights are dequantised to it as they load.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.comm import Communicator
from rankwise.serve._kernels.cuda import rowwise
from rankwise.serve._kernels.cuda.attention import attend, tile_tokens
from rankwise.serve._kernels.cuda.batch import DeviceBatch, KernelLimits
from rankwise.serve._kernels.cuda.cache import rotate_and_cache
from rankwise.serve._kernels.cuda.program import EagerProgram
from rankwise.serve._kernels.ops import (
    Activation,
    Attention,
    DenseMatrix,
    Forward,
    KvCache,
    Norm,
    Ops,
    Storage,
)
from rankwise.serve._kernels.quantized import Weight, dequantize
from rankwise.serve._step import BLOCK_TOKENS


class _Sum(NamedTuple):
    """An addition that is left to the next norm, which reads the same rows anyway."""

    residual: Tensor
    addend: Tensor
    total: Tensor  # not written yet


class CudaOps(Ops):
    def __init__(
        self,
        storage: Storage,
        tensor_group: Communicator | None,
        device: torch.device,
        processors: int,
    ) -> None:
        """`processors` is the device's count of streaming multiprocessors."""
        super().__init__(storage, tensor_group)
        self._device, self._processors = device, processors
        self._limits = KernelLimits(storage.blocks * BLOCK_TOKENS, storage.blocks, tile_tokens=1)
        self._rotations: dict[Tensor, Tensor] = {}  # the layers share one table
        self._batch: DeviceBatch | None = None
        self._sum: _Sum | None = None

    def vector(self, values: Tensor) -> Tensor:
        return super().vector(values).to(self._device)

    def stacked_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> DenseMatrix:
        return DenseMatrix(self._stacked(*weights), None if bias is None else self._stacked(bias))

    def gated_matrix(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None
    ) -> DenseMatrix:
        return DenseMatrix(self._stacked(gate, up), self._stacked(*biases) if biases else None)

    def _stacked(self, *parts: Weight) -> Tensor:
        heights = [part.shape[0] for part in parts]
        shape = (sum(heights), *parts[0].shape[1:])
        whole = torch.empty(shape, dtype=self.storage.weights, device=self._device)
        for place, part in zip(whole.split(heights), parts, strict=True):
            dequantize(part, into=place)
        return whole

    def cache(self, attention: Attention) -> KvCache:
        if (table := attention.rotations) is not None:
            if table not in self._rotations:
                self._rotations[table] = table.to(self._device)
            attention = replace(attention, rotations=self._rotations[table])
        shape = (self.storage.blocks, attention.heads.kv, BLOCK_TOKENS, attention.heads.size)
        keys = torch.empty(shape, dtype=self.storage.cache, device=self._device)
        cache = KvCache(attention, keys, torch.empty_like(keys))
        self._limits = KernelLimits(attention.positions, self.storage.blocks, tile_tokens(cache))
        return cache

    def compile(self, forward: Forward, width: int, max_rows: int) -> EagerProgram:
        def run(batch: DeviceBatch | None, rows: Tensor) -> Tensor:
            self._batch, self._sum = batch, None
            result = forward(rows)
            self._finish_sum()
            return result

        return EagerProgram(run, self._limits, width, self._device)

    def embed(self, table: DenseMatrix, first_token: int) -> Tensor:
        assert self._batch is not None
        return self._sum_over_ranks(rowwise.look_up(table.weight, self._batch.tokens, first_token))

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        assert self._batch is not None
        return x + rowwise.look_up(table, self._batch.positions)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if self._sum is None or self._sum.total is not x:
            return rowwise.normalise(x, norm, self.storage.weights)
        (residual, addend, total), self._sum = self._sum, None
        return rowwise.normalise(residual, norm, self.storage.weights, addend, total)

    def linear(self, x: Tensor, matrix: DenseMatrix) -> Tensor:
        return functional.linear(x.to(self.storage.weights), matrix.weight, matrix.bias)

    def logits(self, x: Tensor, head: DenseMatrix) -> Tensor:
        if x.dtype == torch.float32 or x.is_cpu:  # torch has no mixed product for the interpreter
            return functional.linear(x.float(), head.weight.float())
        return torch.mm(x, head.weight.T, out_dtype=torch.float32)

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        return rowwise.gate(x) if is_gated else functional.gelu(x, approximate="tanh")

    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        assert self._batch is not None
        queries = rotate_and_cache(qkv, cache, self._batch)
        return attend(queries, cache, self._batch, self._processors)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: DenseMatrix, block: int) -> Tensor:
        self._finish_sum()
        if self.tensor_group is not None and self.tensor_group.rank > 0:
            matrix = DenseMatrix(matrix.weight, None)
        addend = self._sum_over_ranks(self.linear(x, matrix))
        self._sum = _Sum(residual, addend, torch.empty_like(residual))
        return self._sum.total

    def _finish_sum(self) -> None:
        if self._sum is not None:
            torch.add(self._sum.residual, self._sum.addend, out=self._sum.total)
            self._sum = None
