"""A step's chunks as one array of numbers, which a single copy takes to the GPU."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rankwise.serve._kernels.block_tables import joined_tables
from rankwise.serve._step import BLOCK_TOKENS, Chunk, blocks_for

# A tile is (first row, count of rows, first position, where its sequence's blocks are listed, and
# where its window blocks are).
TILE_FIELDS = 5
# All that is known of a row of padding: it is in no table, sees no key, and caches nothing.
NOWHERE = -1
# Triton compiles a kernel again for a pointer that is not on 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True)
class KernelLimits:
    """What the kernels can address, and how many tokens they attend to at a time."""

    positions: int
    cache_blocks: int
    tile_tokens: int
    window_blocks: int = 0  # 0 if no layer has them
    adapter_slots: int = 0


class DeviceBatch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    write_blocks: Tensor  # the block that each row's key and value go to
    write_window_blocks: Tensor
    adapters: Tensor  # each row's slot, or NOWHERE
    is_long: Tensor
    decodes: Tensor  # tiles of the chunks that have one token
    prefills: Tensor  # tiles of the others
    blocks: Tensor


_ROW_FIELDS = DeviceBatch._fields.index("decodes")


class Packed(NamedTuple):
    numbers: NDArray[np.int32]
    sections: list[slice]  # one for each field of a `DeviceBatch`

    def over(self, copy: Tensor) -> DeviceBatch:
        """The batch, given where the numbers were copied to."""
        return DeviceBatch(*(copy[section] for section in self.sections))


def pack(chunks: Sequence[Chunk], limits: KernelLimits, padding: int = 0) -> Packed:
    """The kernels trust the result, so the chunks are checked here.

    Where a section starts depends only on the counts of rows and tiles, as a CUDA graph needs.
    """
    parts = [array("i") for _ in DeviceBatch._fields]
    by_row, (decodes, prefills, blocks) = parts[:_ROW_FIELDS], parts[_ROW_FIELDS:]
    tokens, positions, write_blocks, write_window_blocks, adapters, is_long = by_row
    counts = [blocks_for(chunk.end) for chunk in chunks]
    blocks += joined_tables([chunk.blocks for chunk in chunks], counts, limits.cache_blocks)
    to_window = len(blocks) if limits.window_blocks else 0
    if limits.window_blocks:
        tables = [chunk.window_blocks or [] for chunk in chunks]
        blocks += joined_tables(tables, counts, limits.window_blocks)
    for chunk, listed_at in zip(chunks, itertools.accumulate(counts, initial=0), strict=False):
        row, count, start = len(tokens), len(chunk.tokens), chunk.start
        if not 0 <= start < chunk.end <= limits.positions:
            raise ValueError(f"{chunk} lies outside the KV cache")
        if chunk.adapter is not None and not 0 <= chunk.adapter < limits.adapter_slots:
            raise ValueError(f"there is no adapter slot {chunk.adapter}")
        tiles = decodes if count == 1 else prefills
        # Later tokens have more keys to read, so they start first.
        for done in reversed(range(0, count, limits.tile_tokens)):
            size = min(limits.tile_tokens, count - done)
            tiles.extend((row + done, size, start + done, listed_at, listed_at + to_window))
        tokens.fromlist(chunk.tokens)
        positions.extend(range(start, chunk.end))
        for position in range(start, chunk.end):
            write_blocks.append(blocks[listed_at + position // BLOCK_TOKENS])
            write_window_blocks.append(blocks[listed_at + to_window + position // BLOCK_TOKENS])
        adapters.fromlist([NOWHERE if chunk.adapter is None else chunk.adapter] * count)
        is_long.fromlist([chunk.is_long] * count)
    for row in range(len(tokens), len(tokens) + padding):
        decodes.extend((row, 1, NOWHERE, 0, 0))
    for part in by_row:
        part.extend([NOWHERE] * padding)
    return _joined(parts)


def _joined(parts: Sequence["array[int]"]) -> Packed:
    numbers, sections = array("i"), []
    for part in parts:
        sections.append(slice(len(numbers), len(numbers) + len(part)))
        numbers += part
        numbers.extend(itertools.repeat(0, -len(numbers) % _ALIGNMENT))
    sections[-1] = slice(sections[-1].start, None)  # a graph's replays list more blocks, or fewer
    return Packed(np.frombuffer(numbers, np.int32), sections)


def most_numbers(decodes: int, limits: KernelLimits) -> int:
    """The longest that a batch of so many one-token chunks can pack to."""
    tables = 2 if limits.window_blocks else 1
    each = _ROW_FIELDS + TILE_FIELDS + tables * blocks_for(limits.positions)
    return decodes * each + len(DeviceBatch._fields) * _ALIGNMENT
