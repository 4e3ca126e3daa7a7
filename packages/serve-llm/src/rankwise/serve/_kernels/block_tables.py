"""A batch's block tables as one array. The kernels trust it, so it is checked here."""

from array import array
from collections.abc import Sequence

import numpy as np


def joined_tables(
    tables: Sequence[Sequence[int]], counts: Sequence[int], cache_blocks: int
) -> "array[int]":
    """So many blocks of each table, in turn."""
    listed = array("i")
    for table, count in zip(tables, counts, strict=True):
        listed.extend(table[:count])
    if len(listed) < sum(counts):
        raise ValueError("a chunk has too few blocks, and lies outside the KV cache")
    if listed and np.frombuffer(listed, np.uint32).max() >= cache_blocks:
        raise ValueError("a block lies outside the KV cache")
    return listed
