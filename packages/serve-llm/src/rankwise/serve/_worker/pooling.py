"""Adding up the hidden states that make an embedding."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rankwise.serve._kernels.ops import Program
from rankwise.serve._step import Chunk

# Multiples of 1 / _GRID add exactly in float64, so a mean doesn't depend on where chunks are cut.
_GRID = 2.0**26


def pooled_sums(
    chunks: Sequence[Chunk], rows: Tensor, hidden_states: Program, most_rows: int
) -> Iterator[Tensor]:
    """One for each chunk that has pooled rows. `hidden_states` takes `most_rows` at a time."""
    end = 0
    for chunk in chunks:
        end += len(chunk.tokens)
        if chunk.pooled_rows:
            pieces = rows[end - chunk.pooled_rows : end].split(most_rows)
            steps = [(hidden_states((), x).double() * _GRID).round().sum(0) for x in pieces]
            yield torch.stack(steps).sum(0) / _GRID
