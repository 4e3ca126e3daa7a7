"""The ops in plain PyTorch: the reference for the native kernels, and `--enforce-eager`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.serve._kernels.memory import reserve
from rankwise.serve._kernels.ops import Attention, Forward, Norm, Ops, Program
from rankwise.serve._step import BLOCK_TOKENS, Chunk


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor  # rounded to the storage dtype, but kept in float32 for torch to multiply
    bias: Tensor | None


@dataclass(frozen=True)
class _Cache:
    attention: Attention
    entries: Tensor  # [slot, key or value, KV head, head size]


class ReferenceOps(Ops):
    _chunks: Sequence[Chunk] = ()

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> _Matrix:
        return _Matrix(self.vector(weight), None if bias is None else self.vector(bias))

    def gated_matrix(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None
    ) -> _Matrix:
        return self.matrix(torch.cat([gate, up]), torch.cat(biases) if biases else None)

    def cache(self, attention: Attention) -> _Cache:
        heads = attention.heads
        shape = (self.storage.blocks * BLOCK_TOKENS, 2, heads.kv, heads.size)
        return _Cache(attention, reserve(shape, self.storage.cache))

    def compile(self, forward: Forward, width: int, max_rows: int) -> Program:
        def run(chunks: Sequence[Chunk], rows: Tensor | None) -> Tensor:
            self._chunks = chunks
            return forward(torch.empty(0, width) if rows is None else rows)

        return run

    def embed(self, table: _Matrix, first_token: int) -> Tensor:
        ids = (
            torch.tensor([token for chunk in self._chunks for token in chunk.tokens]) - first_token
        )
        mine = (ids >= 0) & (ids < len(table.weight))
        rows = torch.zeros(len(ids), table.weight.shape[1])
        rows[mine] = table.weight[ids[mine]]
        return self._sum_over_ranks(rows)

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        return x + torch.cat([table[chunk.start : chunk.end] for chunk in self._chunks])

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalise(x, norm)

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def gated_linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).tensor_split(2, dim=1)
        return functional.silu(gate) * up

    def gelu_linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        return functional.gelu(self.linear(x, matrix), approximate="tanh")

    def attention(self, qkv: Tensor, cache: _Cache) -> Tensor:
        parts = qkv.split([len(chunk.tokens) for chunk in self._chunks])
        return torch.cat(
            [_attend(c, part, cache) for c, part in zip(self._chunks, parts, strict=True)]
        )

    def add_linear(self, residual: Tensor, x: Tensor, matrix: _Matrix, block: int) -> Tensor:
        residual = residual + self._sum_over_ranks(functional.linear(x, matrix.weight))
        return residual if matrix.bias is None else residual + matrix.bias

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.tensor_group is not None:
            self.tensor_group.allreduce(x)
        return x


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)
    return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)


def _attend(chunk: Chunk, qkv: Tensor, cache: _Cache) -> Tensor:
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
    entries = torch.stack([keys, values], dim=1)
    cache.entries[slots[chunk.start :]] = entries.to(cache.entries.dtype)

    kv_of_query = (torch.arange(heads.queries) + heads.skipped) // heads.group
    keys, values = cache.entries[slots].float()[:, :, kv_of_query].permute(1, 2, 0, 3)
    age = positions[chunk.start :, None] - positions
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys[None],
        values[None],
        attn_mask=(age >= 0) & (age < attention.window),
    )
    return mixed[0].transpose(0, 1).flatten(1)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    (a, b), (cosine, sine) = heads.chunk(2, dim=-1), rotations.chunk(2, dim=-1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)
