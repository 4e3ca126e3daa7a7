"""Boxes (rectangular slices of tensors), and which rank sends each to which. Pure functions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Annotated

import msgspec

Index = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Box = tuple[tuple[Index, Index], ...]  # a start and a stop in each dimension of the whole tensor

# Small enough to stay in cache from the sender's conversion to the receiver's copy.
PIECE_BYTES = 512 * 1024


class Part(msgspec.Struct, frozen=True, array_like=True):
    name: str
    box: Box


class TransferChunk(msgspec.Struct, frozen=True, array_like=True):
    """A box to send. `held` indexes the sender's parts, and `wanted` the receiver's."""

    held: int
    wanted: int
    box: Box


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(sizes(box))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """Indexes `box` in a tensor that holds `outer`."""
    return tuple(
        slice(start - base, stop - base)
        for (start, stop), (base, _) in zip(box, outer, strict=True)
    )


def pieces(box: Box, item_bytes: int) -> Iterator[Box]:
    """Cuts a box into messages of whole rows. Both ends cut alike, so no header is needed."""
    (start, stop), *rest = box
    rows = max(1, PIECE_BYTES // (volume(tuple(rest)) * item_bytes))
    for first in range(start, stop, rows):
        yield ((first, min(first + rows, stop)), *rest)


def is_tiled(shape: Sequence[int], boxes: Collection[Box]) -> bool:
    """Whether the boxes, ignoring repeated and empty ones, form a grid that covers `shape`."""
    if any(len(box) != len(shape) for box in boxes):
        return False
    cells = {box for box in boxes if min(sizes(box), default=1) > 0}
    axes = [sorted({cell[axis] for cell in cells}) for axis in range(len(shape))]
    return len(cells) == math.prod(map(len, axes)) and all(
        [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), size]
        for spans, size in zip(axes, shape, strict=True)
    )


def route(
    held: Sequence[Sequence[Part]],
    wanted: Sequence[Sequence[Part]],
    is_near: Callable[[int, int], bool],
) -> list[list[list[TransferChunk]]]:
    """The chunks to send, by sender and then by receiver. Each wanted element is sent once.

    If several senders hold a part, one near the receiver is preferred, and then the one with the
    least to send so far.
    """
    copies: dict[str, dict[Box, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    for sender, parts in enumerate(held):
        for index, part in enumerate(parts):
            copies[part.name][part.box][sender] = index
    routes: list[list[list[TransferChunk]]] = [[[] for _ in wanted] for _ in held]
    load: Counter[int] = Counter()
    for receiver, parts in enumerate(wanted):
        is_far = [not is_near(sender, receiver) for sender in range(len(held))]
        for index, part in enumerate(parts):
            for box, holders in copies[part.name].items():
                if (shared := _overlap(box, part.box)) is not None:
                    *_, sender = min((is_far[each], load[each], each) for each in holders)
                    routes[sender][receiver].append(TransferChunk(holders[sender], index, shared))
                    load[sender] += volume(shared)
    return routes


def _overlap(one: Box, other: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return box if all(start < stop for start, stop in box) else None
