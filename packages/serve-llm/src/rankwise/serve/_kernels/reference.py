"""The ops in plain PyTorch: the reference for the native kernels, and `--enforce-eager`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels.memory import reserve
from rankwise.serve._kernels.ops import (
    PLAIN,
    Activation,
    Attention,
    Branch,
    DenseMatrix,
    Forward,
    KvCache,
    Mixture,
    Norm,
    Ops,
    Program,
)
from rankwise.serve._kernels.quantized import Weight, dequantize
from rankwise.serve._step import BLOCK_TOKENS, Chunk


@dataclass(frozen=True)
class _LowRankSlots:
    outputs: Sequence[int]
    parts: dict[int, Sequence[LowRank | None]]  # by slot


class ReferenceOps(Ops):
    """Weights are rounded to the storage dtype, but kept in float32 for torch to multiply."""

    _chunks: Sequence[Chunk] = ()

    def stacked_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> DenseMatrix:
        parts = [self.vector(x) if isinstance(x, Tensor) else dequantize(x) for x in weights]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return DenseMatrix(whole, None if bias is None else self.vector(bias))

    def expert_matrices(
        self, count: int, read: Callable[[int], tuple[Weight, Weight, Weight]]
    ) -> list[tuple[DenseMatrix, DenseMatrix]]:
        experts = map(read, range(count))
        return [
            (self.gated_matrix(gate, up, None), self.matrix(down)) for gate, up, down in experts
        ]

    def adapter_slots(self, inputs: int, outputs: Sequence[int]) -> _LowRankSlots:
        return _LowRankSlots(outputs, {})

    def write_adapter(
        self, slots: _LowRankSlots, slot: int, parts: Sequence[LowRank | None]
    ) -> None:
        def rounded(x: Tensor) -> Tensor:
            return x.to(self.storage.weights).to(torch.float32, copy=True)

        slots.parts[slot] = [x and LowRank(rounded(x.a), rounded(x.b), x.scale) for x in parts]

    def cache(self, attention: Attention) -> KvCache:
        heads = attention.heads
        shape = (self.storage.blocks_of(attention) * BLOCK_TOKENS, 2, heads.kv, heads.size)
        keys, values = reserve(shape, self.storage.cache).unbind(1)
        return KvCache(attention, keys, values, self.storage.has_window_blocks(attention))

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

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        if is_gated:
            gate, up = x.tensor_split(2, dim=1)
            return self.activate(gate, activation, is_gated=False) * up
        return (
            functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")
        )

    def add_adapters(self, outputs: Tensor, x: Tensor, slots: _LowRankSlots) -> Tensor:
        for (chunk, own), (_, given) in zip(
            self._by_chunk(outputs), self._by_chunk(x), strict=True
        ):
            parts = () if chunk.adapter is None else slots.parts.get(chunk.adapter, ())
            for part, columns in zip(parts, own.split(list(slots.outputs), 1), strict=False):
                if part is not None:
                    columns += given @ part.a.T @ part.b.T * part.scale
        return outputs

    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        return torch.cat([_attend(chunk, rows, cache) for chunk, rows in self._by_chunk(qkv)])

    def _by_chunk(self, rows: Tensor) -> list[tuple[Chunk, Tensor]]:
        parts = rows.split([len(chunk.tokens) for chunk in self._chunks])
        return list(zip(self._chunks, parts, strict=True))

    def add_linear(
        self,
        residual: Tensor,
        x: Tensor,
        matrix: DenseMatrix,
        block: int,
        branch: Branch = PLAIN,
        adapters: _LowRankSlots | None = None,
    ) -> Tensor:
        own = functional.linear(x, matrix.weight)
        total = self._sum_over_ranks(self.add_adapters(own, x, adapters) if adapters else own)
        return _join(residual, total if matrix.bias is None else total + matrix.bias, branch)

    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        mixtures: Sequence[Mixture],
        activation: Activation,
        block: int,
        branch: Branch = PLAIN,
    ) -> Tensor:
        own = torch.zeros_like(residual)
        for mixture in mixtures:
            chosen, weights = _route(self.linear(x, mixture.router), mixture)
            for expert, (gated, down) in zip(mixture.held, mixture.experts, strict=True):
                rows, choices = torch.where(chosen == expert)
                if len(rows):
                    outputs = self.linear(self.gated_linear(x[rows], gated, activation), down)
                    own[rows] += outputs * weights[rows, choices, None]
        return _join(residual, self._sum_over_ranks(own), branch)


def _route(logits: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights."""
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : mixture.per_token]
    if mixture.gating == "softmax_of_chosen":
        return chosen, logits.gather(1, chosen).softmax(1)
    weights = logits.sigmoid() if mixture.gating == "sigmoid" else logits.softmax(1)
    return chosen, weights.gather(1, chosen)


def _join(residual: Tensor, total: Tensor, branch: Branch) -> Tensor:
    normed = total if branch.norm is None else _normalise(total, branch.norm)
    return residual.add(normed, alpha=branch.multiplier)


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
    table = attention.long_rotations if chunk.is_long else None
    if (table := attention.rotations if table is None else table) is not None:
        rotations = table[chunk.start : chunk.end, None]
        queries, keys = _rotate(queries, rotations), _rotate(keys, rotations)
    positions = torch.arange(max(0, chunk.start + 1 - attention.window), chunk.end)
    blocks = chunk.window_blocks if cache.has_window_blocks else chunk.blocks
    slots = torch.tensor(blocks)[positions // BLOCK_TOKENS] * BLOCK_TOKENS
    slots += positions % BLOCK_TOKENS
    for cached, new in ((cache.keys, keys), (cache.values, values)):
        cached[slots[-len(new) :]] = new.to(cached.dtype)

    kv_of_query = (torch.arange(heads.queries) + heads.skipped) // heads.group
    keys, values = (x[slots].float()[:, kv_of_query] for x in (cache.keys, cache.values))
    queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    age = positions[-len(qkv) :, None] - positions
    is_seen = (age >= 0) & (age < attention.window)
    if attention.cap is None:
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=is_seen, scale=attention.scale
        )
    else:
        scores = torch.tanh(queries @ keys.mT * (attention.scale / attention.cap)) * attention.cap
        mixed = scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ values
    return mixed[0].transpose(0, 1).flatten(1)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    (cosine, sine), half = rotations.chunk(2, dim=-1), rotations.shape[-1] // 2
    a, b, rest = heads.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], dim=-1)
