"""The ops in plain PyTorch: the reference for the native kernels, and `--enforce-eager`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.serve._kernels.memory import reserve
from rankwise.serve._kernels.ops import Attention, DenseMatrix, Forward, KvCache, Norm, Ops, Program
from rankwise.serve._kernels.quantized import Weight, dequantize
from rankwise.serve._step import BLOCK_TOKENS, Chunk


class ReferenceOps(Ops):
    """Weights are rounded to the storage dtype, but kept in float32 for torch to multiply."""

    _chunks: Sequence[Chunk] = ()

    def stacked_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> DenseMatrix:
        parts = [self.vector(x) if isinstance(x, Tensor) else dequantize(x) for x in weights]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return DenseMatrix(whole, None if bias is None else self.vector(bias))

    def gated_matrix(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None
    ) -> DenseMatrix:
        return self.stacked_matrix([gate, up], torch.cat(biases) if biases else None)

    def cache(self, attention: Attention) -> KvCache:
        heads = attention.heads
        shape = (self.storage.blocks * BLOCK_TOKENS, 2, heads.kv, heads.size)
        return KvCache(attention, *reserve(shape, self.storage.cache).unbind(1))

    def compile(self, forward: Forward, width: int, max_rows: int) -> Program:
        def run(chunks: Sequence[Chunk], rows: Tensor | None) -> Tensor:
            self._chunks = chunks
            return forward(torch.empty(0, width) if rows is None else rows)

        return run

    def embed(self, table: DenseMatrix, first_token: int) -> Tensor:
        ids = torch.tensor([x for chunk in self._chunks for x in chunk.tokens]) - first_token
        mine = (ids >= 0) & (ids < len(table.weight))
        rows = torch.zeros(len(ids), table.weight.shape[1])
        rows[mine] = table.weight[ids[mine]]
        return self._sum_over_ranks(rows)

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        return x + torch.cat([table[chunk.start : chunk.end] for chunk in self._chunks])

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalise(x, norm)

    def linear(self, x: Tensor, matrix: DenseMatrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def gated_linear(self, x: Tensor, matrix: DenseMatrix) -> Tensor:
        gate, up = self.linear(x, matrix).tensor_split(2, dim=1)
        return functional.silu(gate) * up

    def gelu_linear(self, x: Tensor, matrix: DenseMatrix) -> Tensor:
        return functional.gelu(self.linear(x, matrix), approximate="tanh")

    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        parts = qkv.split([len(chunk.tokens) for chunk in self._chunks])
        return torch.cat(
            [_attend(c, part, cache) for c, part in zip(self._chunks, parts, strict=True)]
        )

    def add_linear(self, residual: Tensor, x: Tensor, matrix: DenseMatrix, block: int) -> Tensor:
        residual = residual + self._sum_over_ranks(functional.linear(x, matrix.weight))
        return residual if matrix.bias is None else residual + matrix.bias


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)
    return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)


def _attend(chunk: Chunk, qkv: Tensor, cache: KvCache) -> Tensor:
    attention, heads = cache.attention, cache.attention.heads
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split(
        [heads.queries, heads.kv, heads.kv], dim=1
    )
    if attention.head_norms:
        queries, keys = map(_normalise, (queries, keys), attention.head_norms)
    if attention.rotations is not None:
        rotations = attention.rotations[chunk.start : chunk.end, None]
        queries, keys = _rotate(queries, rotations), _rotate(keys, rotations)
    positions = torch.arange(chunk.end)
    slots = torch.tensor(chunk.blocks)[positions // BLOCK_TOKENS] * BLOCK_TOKENS
    slots += positions % BLOCK_TOKENS
    for cached, new in ((cache.keys, keys), (cache.values, values)):
        cached[slots[chunk.start :]] = new.to(cached.dtype)

    kv_of_query = (torch.arange(heads.queries) + heads.skipped) // heads.group
    keys, values = (x[slots].float()[:, kv_of_query] for x in (cache.keys, cache.values))
    queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    age = positions[chunk.start :, None] - positions
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, attn_mask=(age >= 0) & (age < attention.window)
    )
    return mixed[0].transpose(0, 1).flatten(1)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    (a, b), (cosine, sine) = heads.chunk(2, dim=-1), rotations.chunk(2, dim=-1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)
