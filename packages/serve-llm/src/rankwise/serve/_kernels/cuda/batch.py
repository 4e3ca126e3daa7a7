"""A step's chunks as one array of numbers, which a single copy takes to the GPU."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rankwise.serve._step import BLOCK_TOKENS, Chunk, blocks_for

# A tile is (first row, count of rows, first position, where its sequence's blocks are listed).
TILE_FIELDS = 4
# The token and position of a row of padding: it is in no table, sees no key, and caches nothing.
NOWHERE = -1
# Triton compiles a kernel again for a pointer that is not on 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True)
class KernelLimits:
    """What the kernels can address, and how many tokens they attend to at a time."""

    positions: int
    cache_blocks: int
    tile_tokens: int


class DeviceBatch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    write_blocks: Tensor  # the block that each row's key and value go to
    decodes: Tensor  # tiles of the chunks that have one token
    prefills: Tensor  # tiles of the others
    blocks: Tensor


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
    parts = tokens, positions, write_blocks, decodes, prefills, blocks = [
        array("i") for _ in DeviceBatch._fields
    ]
    for chunk in chunks:
        row, count, start, own = len(tokens), len(chunk.tokens), chunk.start, chunk.blocks
        if not 0 <= start < chunk.end <= min(limits.positions, len(own) * BLOCK_TOKENS):
            raise ValueError(f"{chunk} lies outside the KV cache")
        tiles = decodes if count == 1 else prefills
        # Later tokens have more keys to read, so they start first.
        for done in reversed(range(0, count, limits.tile_tokens)):
            size = min(limits.tile_tokens, count - done)
            tiles.extend((row + done, size, start + done, len(blocks)))
        tokens.fromlist(chunk.tokens)
        positions.extend(range(start, chunk.end))
        write_blocks.extend(own[position // BLOCK_TOKENS] for position in range(start, chunk.end))
        blocks.fromlist(own[: blocks_for(chunk.end)])
    if blocks and np.frombuffer(blocks, np.uint32).max() >= limits.cache_blocks:
        raise ValueError("a block lies outside the KV cache")
    for row in range(len(tokens), len(tokens) + padding):
        decodes.extend((row, 1, NOWHERE, 0))
    for part in (tokens, positions, write_blocks):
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
    each = 3 + TILE_FIELDS + blocks_for(limits.positions)
    return decodes * each + len(DeviceBatch._fields) * _ALIGNMENT
