"""The ops as cuBLAS products and Triton kernels.

The residual stream, the routing and the logits are float32. All else is in the weights' dtype,
which is what tensor cores multiply. Quantised weights are dequantised to it as they load.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.comm import Communicator
from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels.cuda import rowwise
from rankwise.serve._kernels.cuda.adapters import StackedAdapters
from rankwise.serve._kernels.cuda.attention import attend, tile_tokens
from rankwise.serve._kernels.cuda.batch import DeviceBatch, KernelLimits
from rankwise.serve._kernels.cuda.cache import rotate_and_cache
from rankwise.serve._kernels.cuda.experts import StackedExperts, add_routed, route
from rankwise.serve._kernels.cuda.grouped import Groups, group
from rankwise.serve._kernels.cuda.program import EagerProgram
from rankwise.serve._kernels.ops import (
    PLAIN,
    Activation,
    Attention,
    Branch,
    DenseMatrix,
    Forward,
    KvCache,
    Matrix,
    Mixture,
    Norm,
    Ops,
    Storage,
)
from rankwise.serve._kernels.quantized import Weight, dequantize
from rankwise.serve._step import BLOCK_TOKENS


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
        self._limits = KernelLimits(
            storage.blocks * BLOCK_TOKENS, storage.blocks, 1, adapter_slots=storage.adapter_slots
        )
        self._rotations: dict[Tensor, Tensor] = {}  # layers that rotate alike share a table
        self._batch: DeviceBatch | None = None
        self._addition: rowwise.Addition | None = None
        self._rows_by_slot: Groups | None = None  # found once in a step, for all layers
        self._rewritten: StackedExperts | None = None

    def vector(self, values: Tensor) -> Tensor:
        return super().vector(values).to(self._device)

    def stacked_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> DenseMatrix:
        return DenseMatrix(self._stacked(*weights), None if bias is None else self._stacked(bias))

    def _stacked(self, *parts: Weight) -> Tensor:
        heights = [part.shape[0] for part in parts]
        shape = (sum(heights), *parts[0].shape[1:])
        whole = self._empty(*shape)
        for place, part in zip(whole.split(heights), parts, strict=True):
            dequantize(part, into=place)
        return whole

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.storage.weights, device=self._device)

    def expert_matrices(
        self, count: int, read: Callable[[int], tuple[Weight, Weight, Weight]]
    ) -> StackedExperts | None:
        experts = self._rewritten
        for index in range(count):
            gate, up, down = read(index)
            width, inner = down.shape
            experts = experts or StackedExperts(
                self._empty(count, 2 * inner, width), self._empty(count, width, inner)
            )
            places = *experts.gated[index].chunk(2), experts.down[index]
            for place, weight in zip(places, (gate, up, down), strict=True):
                dequantize(weight, into=place)
        return experts

    def rewrite(self, held: Matrix, load: Callable[[], Matrix]) -> None:
        """A layer's experts are too large to hold twice, so they load straight into place."""
        if not isinstance(held, StackedExperts):
            super().rewrite(held, load)
            return
        self._rewritten = held
        try:
            load()
        finally:
            self._rewritten = None

    def adapter_slots(self, inputs: int, outputs: Sequence[int]) -> StackedAdapters:
        return StackedAdapters(self.storage, inputs, outputs, self._device)

    def write_adapter(
        self, slots: StackedAdapters, slot: int, parts: Sequence[LowRank | None]
    ) -> None:
        slots.write(slot, parts)

    def cache(self, attention: Attention) -> KvCache:
        attention = replace(
            attention,
            rotations=self._uploaded(attention.rotations),
            long_rotations=self._uploaded(attention.long_rotations),
        )
        blocks, heads = self.storage.blocks_of(attention), attention.heads
        shape = (blocks, heads.kv, BLOCK_TOKENS, heads.size)
        keys = torch.empty(shape, dtype=self.storage.cache, device=self._device)
        has_window_blocks = self.storage.has_window_blocks(attention)
        cache = KvCache(attention, keys, torch.empty_like(keys), has_window_blocks)
        self._limits = replace(
            self._limits,
            positions=attention.positions,
            tile_tokens=tile_tokens(cache),
            window_blocks=blocks if has_window_blocks else self._limits.window_blocks,
        )
        return cache

    def _uploaded(self, rotations: Tensor | None) -> Tensor | None:
        if rotations is None:
            return None
        if rotations not in self._rotations:
            self._rotations[rotations] = rotations.to(self._device)
        return self._rotations[rotations]

    def compile(self, forward: Forward, width: int, max_rows: int) -> EagerProgram:
        def run(batch: DeviceBatch | None, rows: Tensor) -> Tensor:
            self._batch, self._addition, self._rows_by_slot = batch, None, None
            result = forward(rows)
            self._finish_addition()
            return result.float()

        return EagerProgram(run, self._limits, width, self._device)

    def embed(self, table: DenseMatrix, first_token: int) -> Tensor:
        assert self._batch is not None
        return self._sum_over_ranks(rowwise.look_up(table.weight, self._batch.tokens, first_token))

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        assert self._batch is not None
        return x + rowwise.look_up(table, self._batch.positions)

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if self._addition is None or self._addition.total is not x:
            return rowwise.normalise(x, norm, self.storage.weights)
        addition, self._addition = self._addition, None
        return rowwise.normalise(addition, norm, self.storage.weights)

    def as_input(self, x: Tensor) -> Tensor:
        return self.norm(x, None)

    def linear(self, x: Tensor, matrix: DenseMatrix) -> Tensor:
        return functional.linear(x.to(self.storage.weights), matrix.weight, matrix.bias)

    def logits(self, x: Tensor, head: DenseMatrix) -> Tensor:
        return _float32_linear(x, head)

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        return rowwise.activate(x, activation, is_gated)

    def add_adapters(self, outputs: Tensor, x: Tensor, slots: StackedAdapters) -> Tensor:
        assert self._batch is not None
        if self._rows_by_slot is None:
            self._rows_by_slot = group(self._batch.adapters, self.storage.adapter_slots)
        slots.add_to(outputs, x.to(self.storage.weights), self._rows_by_slot)
        return outputs

    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        assert self._batch is not None
        queries = rotate_and_cache(qkv, cache, self._batch)
        return attend(queries, cache, self._batch, self._processors)

    def add_linear(
        self,
        residual: Tensor,
        x: Tensor,
        matrix: DenseMatrix,
        block: int,
        branch: Branch = PLAIN,
        adapters: StackedAdapters | None = None,
    ) -> Tensor:
        self._finish_addition()
        if self.tensor_group is not None and self.tensor_group.rank > 0:
            matrix = DenseMatrix(matrix.weight, None)
        x = x.to(self.storage.weights)
        is_widened = self._addend_dtype(branch) != x.dtype
        own = _float32_linear(x, matrix) if is_widened else self.linear(x, matrix)
        if adapters is not None:
            own = self.add_adapters(own, x, adapters)
        return self._add_later(residual, own, branch)

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        mixtures: Sequence[Mixture],
        activation: Activation,
        block: int,
        branch: Branch = PLAIN,
    ) -> Tensor:
        self._finish_addition()
        x, positions = x.to(self.storage.weights), self._batch and self._batch.positions
        own = torch.zeros_like(residual, dtype=self._addend_dtype(branch))
        for mixture in mixtures:
            if mixture.held:
                routes = route(_float32_linear(x, mixture.router), mixture, positions)
                add_routed(own, x, mixture.experts, routes, activation)
        return self._add_later(residual, own, branch)

    def _addend_dtype(self, branch: Branch) -> torch.dtype:
        """What a norm or a multiplier is yet to shrink may lie beyond float16's range."""
        is_plain = branch.norm is None and branch.multiplier == 1
        may_overflow = self.storage.weights == torch.float16 and not is_plain
        return torch.float32 if may_overflow else self.storage.weights

    def _add_later(self, residual: Tensor, own: Tensor, branch: Branch) -> Tensor:
        total = torch.empty_like(residual)
        self._addition = rowwise.Addition(residual, self._sum_over_ranks(own), branch, total)
        return total

    def _finish_addition(self) -> None:
        if self._addition is not None:
            rowwise.finish(self._addition)
            self._addition = None


def _float32_linear(x: Tensor, matrix: DenseMatrix) -> Tensor:
    if x.dtype == torch.float32 or x.is_cpu:  # torch has no mixed product for the interpreter
        product = functional.linear(x.float(), matrix.weight.float())
    else:
        product = torch.mm(x, matrix.weight.T, out_dtype=torch.float32)
    return product if matrix.bias is None else product.add_(matrix.bias)
