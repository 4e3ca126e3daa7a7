# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Paged attention in Triton. torch's own wants blocks of 256 tokens, and whole groups of heads.

One program takes a tile of tokens and all the query heads of one KV head, so each key and value is
read once. A decoded token is a tile by itself, which would leave most of the GPU idle: its keys are
split among several programs, and a second kernel merges what they found.
"""

import builtins
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankwise.serve._kernels.cuda.batch import TILE_FIELDS, DeviceBatch
from rankwise.serve._kernels.cuda.functions import tanh
from rankwise.serve._kernels.cuda.grouped import LEAST_SIDE
from rankwise.serve._kernels.ops import KvCache
from rankwise.serve._step import BLOCK_TOKENS

_MOST_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 4
_MERGE_TILE = 4096
_LOG2_E = math.log2(math.e)

if triton.knobs.runtime.interpret:

    def range(*bounds):
        """Triton 3.6's interpreter reads a loop's bounds in a way that newer NumPy refuses."""
        numbers = (x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds)
        return builtins.range(*numbers)


class _Shape(NamedTuple):
    pairs: int  # pairs of a token and a query head
    keys: int
    padded: int  # the head size


def _shape(cache: KvCache, is_decode: bool) -> _Shape:
    """Sized for the 99 KiB of shared memory that the smallest supported GPU has."""
    heads = cache.attention.heads
    padded = max(LEAST_SIDE, triton.next_power_of_2(heads.size))
    if cache.keys.dtype == torch.float32:  # no tensor cores
        pairs, keys = 32, 32 if padded <= 64 else 16
    else:
        pairs, keys = (128, 64) if padded <= 128 else (64, 32)
    pairs = max(LEAST_SIDE if is_decode else pairs, triton.next_power_of_2(heads.group))
    return _Shape(pairs, keys, padded)


def tile_tokens(cache: KvCache) -> int:
    return _shape(cache, is_decode=False).pairs // cache.attention.heads.group


def attend(queries: Tensor, cache: KvCache, batch: DeviceBatch, processors: int) -> Tensor:
    """`processors` is how many streaming multiprocessors there are to fill."""
    output = torch.empty_like(queries)
    if len(batch.prefills):
        _launch(queries, cache, batch.prefills, batch.blocks, output, None)
    if len(batch.decodes):
        _decode(queries, cache, batch, output, processors)
    return output


def _decode(
    queries: Tensor, cache: KvCache, batch: DeviceBatch, output: Tensor, processors: int
) -> None:
    heads, shape = cache.attention.heads, _shape(cache, is_decode=True)
    tiles = len(batch.decodes) // TILE_FIELDS
    # Not by the sequences' lengths, which change between the replays of a graph.
    splits = min(triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, tiles * heads.kv), _MOST_SPLITS)
    vectors = tiles * heads.queries
    mixes = queries.new_empty((vectors, splits, heads.size), dtype=torch.float32)
    weights = queries.new_empty((vectors, splits, 2), dtype=torch.float32)
    _launch(queries, cache, batch.decodes, batch.blocks, mixes, weights)
    at_once = max(1, _MERGE_TILE // (_MOST_SPLITS * shape.padded))
    _merge[(triton.cdiv(vectors, at_once),)](
        *(mixes, weights, batch.decodes, output, vectors, splits),
        QUERIES=heads.queries,
        SIZE=heads.size,
        PADDED=shape.padded,
        VECTORS=at_once,
        SPLITS=_MOST_SPLITS,
        FIELDS=TILE_FIELDS,
    )


def _launch(
    queries: Tensor,
    cache: KvCache,
    tiles: Tensor,
    blocks: Tensor,
    output: Tensor,
    weights: Tensor | None,
) -> None:
    heads, shape = cache.attention.heads, _shape(cache, is_decode=weights is not None)
    splits, attention = 1 if weights is None else weights.shape[1], cache.attention
    cap = None if attention.cap is None else attention.cap * _LOG2_E
    _attend[(len(tiles) // TILE_FIELDS, heads.kv, splits)](
        *(queries, cache.keys, cache.values, tiles, blocks, output, weights),
        *(int(cache.has_window_blocks), attention.window, attention.scale * _LOG2_E, cap),
        QUERIES=heads.queries,
        KV=heads.kv,
        SIZE=heads.size,
        GROUP=heads.group,
        SKIPPED=heads.skipped,
        PAIRS=shape.pairs,
        KEYS=shape.keys,
        PADDED=shape.padded,
        BLOCK=BLOCK_TOKENS,
        FIELDS=TILE_FIELDS,
        num_warps=8 if shape.pairs * shape.padded >= 128 * 64 else 4,
        num_stages=3,
    )


@triton.jit(do_not_specialize=["table", "window"])
def _attend(
    queries,
    keys,
    values,
    tiles,
    blocks,
    output,
    weights,
    table,
    window,
    scale,
    cap,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    SKIPPED: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    FIELDS: tl.constexpr,
):
    """A running softmax, in base 2. With `weights`, over one split of the keys, and undivided."""
    tile = tl.program_id(0)
    kv = tl.program_id(1)
    first_row = tl.load(tiles + tile * FIELDS)
    count = tl.load(tiles + tile * FIELDS + 1)
    start = tl.load(tiles + tile * FIELDS + 2)
    own_blocks = blocks + tl.load(tiles + tile * FIELDS + 3 + table)

    pair = tl.arange(0, PAIRS)
    token = pair // GROUP
    head = kv * GROUP + pair % GROUP - SKIPPED
    is_used = (token < count) & (head >= 0) & (head < QUERIES)
    column = tl.arange(0, PADDED)[None, :]
    inside = is_used[:, None] & (column < SIZE)
    query_at = ((first_row + token).to(tl.int64) * QUERIES + head)[:, None] * SIZE + column
    query = tl.load(queries + query_at, mask=inside, other=0.0)

    oldest = tl.maximum(start + 1 - window, 0)
    begin = oldest // KEYS * KEYS
    end = start + count
    if weights is not None:
        together = tl.num_programs(2) * KEYS
        share = (end - begin + together - 1) // together * KEYS
        begin += tl.program_id(2) * share
        end = tl.minimum(end, begin + share)

    # Finite, so that a pair which has seen no key yet doesn't subtract infinity from itself.
    peak = tl.full([PAIRS], -1e30, tl.float32)
    total = tl.zeros([PAIRS], tl.float32)
    mix = tl.zeros([PAIRS, PADDED], tl.float32)
    for first in range(begin, end, KEYS):
        position = first + tl.arange(0, KEYS)
        # What lies outside these was freed or never written, and may be NaN.
        is_cached = (position >= oldest) & (position < end)
        block = tl.load(own_blocks + position // BLOCK, mask=is_cached, other=0).to(tl.int64)
        at = ((block * KV + kv) * BLOCK + position % BLOCK)[:, None] * SIZE + column
        is_written = is_cached[:, None] & (column < SIZE)
        key = tl.load(keys + at, mask=is_written, other=0.0)
        value = tl.load(values + at, mask=is_written, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if cap is not None:
            scores = cap * tanh(scores / cap)
        age = (start + token)[:, None] - position[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        odds = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(peak - higher)
        total = total * fade + tl.sum(odds, axis=1)
        mix = tl.dot(odds.to(value.dtype), value, mix * fade[:, None], input_precision="ieee")
        peak = higher

    if weights is None:
        mix /= tl.where(total == 0, 1.0, total)[:, None]
        tl.store(output + query_at, mix.to(output.dtype.element_ty), mask=inside)
    else:
        part = (tile.to(tl.int64) * QUERIES + head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(output + part[:, None] * SIZE + column, mix, mask=inside)
        tl.store(weights + 2 * part, peak, mask=is_used)
        tl.store(weights + 2 * part + 1, total, mask=is_used)


@triton.jit(do_not_specialize=["vectors", "splits"])
def _merge(
    mixes,
    weights,
    tiles,
    output,
    vectors,
    splits,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    SPLITS: tl.constexpr,
    FIELDS: tl.constexpr,
):
    """A vector is one query head of one decoded token."""
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    split = tl.arange(0, SPLITS)[None, :]
    column = tl.arange(0, PADDED)
    part = vector.to(tl.int64)[:, None] * splits + split
    exists = (vector < vectors)[:, None] & (split < splits)
    peaks = tl.load(weights + 2 * part, mask=exists, other=-1e30)
    totals = tl.load(weights + 2 * part + 1, mask=exists, other=0.0)
    parts = tl.load(
        mixes + part[:, :, None] * SIZE + column[None, None, :],
        mask=exists[:, :, None] & (column < SIZE)[None, None, :],
        other=0.0,
    )
    fade = tl.exp2(peaks - tl.max(peaks, axis=1)[:, None])
    total = tl.sum(totals * fade, axis=1)
    mix = tl.sum(parts * fade[:, :, None], axis=1) / tl.where(total == 0, 1.0, total)[:, None]
    row = tl.load(tiles + vector // QUERIES * FIELDS, mask=vector < vectors, other=0).to(tl.int64)
    tl.store(
        output + (row * QUERIES + vector % QUERIES)[:, None] * SIZE + column[None, :],
        mix.to(output.dtype.element_ty),
        mask=(vector < vectors)[:, None] & (column < SIZE)[None, :],
    )
