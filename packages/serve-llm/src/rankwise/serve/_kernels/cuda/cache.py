# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernel that norms and rotates heads, and writes them to the KV cache.

Keys and values are each [block, KV head, position in the block, head size].
"""

import triton
import triton.language as tl
from torch import Tensor

from rankwise.serve._kernels.cuda.batch import DeviceBatch
from rankwise.serve._kernels.ops import KvCache
from rankwise.serve._step import BLOCK_TOKENS

_TILE = 2048


def rotate_and_cache(qkv: Tensor, cache: KvCache, batch: DeviceBatch) -> Tensor:
    """Returns the queries, in the cache's dtype."""
    attention, heads = cache.attention, cache.attention.heads
    queries = cache.keys.new_empty((len(qkv), heads.queries * heads.size))
    norms, padded = attention.head_norms, triton.next_power_of_2(heads.size)
    vectors, at_once = qkv.numel() // heads.size, max(1, _TILE // padded)
    write_blocks = batch.write_window_blocks if cache.has_window_blocks else batch.write_blocks
    tables = attention.rotations, attention.long_rotations
    _rotate_and_cache[(triton.cdiv(vectors, at_once),)](
        *(qkv, batch.positions, write_blocks, batch.is_long, *tables),
        *((norms[0].weight, norms[1].weight, float(norms[0].epsilon)) if norms else [None] * 3),
        *(queries, cache.keys, cache.values, vectors),
        QUERIES=heads.queries,
        KV=heads.kv,
        SIZE=heads.size,
        ROTATED=heads.size if tables[0] is None else tables[0].shape[1],
        PADDED=padded,
        VECTORS=at_once,
        BLOCK=BLOCK_TOKENS,
    )
    return queries


@triton.jit(do_not_specialize=["vectors"])
def _rotate_and_cache(
    qkv,
    positions,
    write_blocks,
    is_long,
    rotations,
    long_rotations,
    query_norm,
    key_norm,
    epsilon,
    queries,
    keys,
    values,
    vectors,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A vector is one head of one row: a query, a key or a value."""
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row = vector // (QUERIES + 2 * KV)
    head = vector % (QUERIES + 2 * KV)
    position = tl.load(positions + row, mask=vector < vectors, other=-1)
    write_block = tl.load(write_blocks + row, mask=vector < vectors, other=0).to(tl.int64)
    column = tl.arange(0, PADDED)[None, :]
    inside = (vector < vectors) & (column < SIZE)
    is_placed = inside & (position >= 0)

    # Rotation pairs each number with its partner in the other half of the rotated part.
    is_low = column < ROTATED // 2
    across = tl.where(is_low, column + ROTATED // 2, column - ROTATED // 2)
    source = qkv + vector.to(tl.int64) * SIZE
    given = tl.load(source + column, mask=inside, other=0.0).to(tl.float32)
    partner = tl.load(source + across, mask=inside, other=0.0).to(tl.float32)
    x = given
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / SIZE + epsilon)
        x *= scale * _either(head < QUERIES, query_norm + column, key_norm + column, column < SIZE)
        partner *= scale * _either(
            head < QUERIES, query_norm + across, key_norm + across, column < SIZE
        )
    if rotations is not None:
        angle = position.to(tl.int64) * ROTATED + tl.where(is_low, column, across)
        cosines = rotations + angle
        if long_rotations is not None:
            takes_long = tl.load(is_long + row, mask=vector < vectors, other=0) > 0
            cosines = tl.where(takes_long, long_rotations + angle, cosines)
        cosine = tl.load(cosines, mask=is_placed & (column < ROTATED), other=0.0)
        sine = tl.load(cosines + ROTATED // 2, mask=is_placed & (column < ROTATED), other=0.0)
        x = tl.where(column < ROTATED, x * cosine + tl.where(is_low, -partner, partner) * sine, x)

    is_value = head >= QUERIES + KV
    result = tl.where(is_value, given, x).to(keys.dtype.element_ty)
    query_at = (row.to(tl.int64) * QUERIES + head) * SIZE + column
    tl.store(queries + query_at, result, mask=inside & (head < QUERIES))
    kv = tl.where(is_value, head - QUERIES - KV, head - QUERIES)
    at = ((write_block * KV + kv) * BLOCK + position % BLOCK) * SIZE + column
    tl.store(keys + at, result, mask=is_placed & (head >= QUERIES) & (head < QUERIES + KV))
    tl.store(values + at, result, mask=is_placed & is_value)


@triton.jit
def _either(is_first, first, second, mask):
    one = tl.load(first, mask=mask, other=0.0)
    other = tl.load(second, mask=mask, other=0.0)
    return tl.where(is_first, one, other)
