"""A recorded forward pass, and its replay.

That is one native call, unless the tensor group's backend can be called only from Python. Then
each all-reduce ends a run of ops.
"""

import enum
import struct
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.comm.runtime.collectives import ManagedCommunicator
from rankwise.comm.runtime.tensors import DTYPE_CODES
from rankwise.serve._kernels import _native
from rankwise.serve._kernels.block_tables import joined_tables
from rankwise.serve._kernels.ops import Storage
from rankwise.serve._step import Chunk, blocks_for

Field = Tensor | int | float | None


class Kind(enum.IntEnum):
    """As in `native/ops.h`."""

    EMBED, ADD_POSITIONS, NORM, LAYER_NORM, LINEAR, GATED, ACTIVATED = range(7)
    EXACT_LINEAR, ADD_EXACT, ROTARY, ATTENTION, SCALE, ACTIVATE = range(7, 13)
    SQUARE_HEADS, NORM_ACROSS_HEADS, EXPERTS, SHRINK, EXPAND, ALLREDUCE = range(13, 19)


def as_struct(fields: Sequence[Field], size: int) -> bytes:
    """A tensor stands for its address, so it must outlive the result."""
    assert 8 * len(fields) <= size
    packed = b""
    for field in fields:
        if isinstance(field, Tensor):
            assert field.is_cpu
            assert field.is_contiguous()
            field = field.data_ptr()
        packed += (
            struct.pack("d", field) if isinstance(field, float) else struct.pack("q", field or 0)
        )
    return packed.ljust(size, b"\0")


def as_tensor(structs: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(structs, np.uint8))


class Tape:
    def __init__(self, max_rows: int, storage: Storage, group: Communicator | None) -> None:
        self.max_rows, self._storage, self._group = max_rows, storage, group
        self._capsule = (
            group.allreduce_capsule() if isinstance(group, ManagedCommunicator) else None
        )
        # What the recorded ops can address. None: they don't use the batch's positions at all.
        self.max_positions: int | None = None
        self.uses_window_blocks = False
        self._runs: list[tuple[bytes, Tensor | None]] = [(b"", None)]
        self._kept: list[object] = []

    def limit_to(self, positions: int) -> None:
        self.max_positions = min(positions, self.max_positions or positions)

    def keep(self, owner: object) -> None:
        self._kept.append(owner)

    def op(self, kind: Kind, *fields: Field) -> bytes:
        """An `op_t`, which is valid for as long as the tape."""
        self._kept += [field for field in fields if isinstance(field, Tensor)]
        return as_struct((kind, *fields), _native.OP_BYTES)

    def record(self, kind: Kind, *fields: Field) -> None:
        self.append(self.op(kind, *fields))

    def append(self, ops: bytes) -> None:
        self._runs[-1] = (self._runs[-1][0] + ops, None)

    def record_allreduce(self, buffer: Tensor) -> None:
        assert buffer.dtype in (torch.float32, torch.float64)
        if self._capsule is not None:
            self.record(Kind.ALLREDUCE, buffer, buffer.shape[1], DTYPE_CODES[buffer.dtype])
        else:
            self._runs[-1:] = [(self._runs[-1][0], buffer), (b"", None)]

    def replay(self, machine: "_native.Machine", chunks: Sequence[Chunk], rows: int) -> None:
        batch = self._pack(chunks, rows)
        for ops, buffer in self._runs:
            _native.run(machine, ops, batch, self._capsule)
            if buffer is not None and self._group is not None:
                self._group.allreduce(buffer[:rows])

    def _pack(self, chunks: Sequence[Chunk], rows: int) -> tuple[int, bytes, bytes, bytes]:
        """The kernels trust this, so it is checked here."""
        tokens, table = array("i"), array("i")
        counts = [blocks_for(chunk.end) if self.max_positions else 0 for chunk in chunks]
        blocks = joined_tables([chunk.blocks for chunk in chunks], counts, self._storage.blocks)
        to_window, listed_at = len(blocks), 0
        if self.uses_window_blocks:
            tables = [chunk.window_blocks or [] for chunk in chunks]
            blocks += joined_tables(tables, counts, self._storage.window_blocks)
        for chunk, count in zip(chunks, counts, strict=True):
            self._check(chunk)
            table.extend((len(tokens), len(chunk.tokens), chunk.start, listed_at))
            slot = -1 if chunk.adapter is None else chunk.adapter
            table.extend((listed_at + to_window, slot, chunk.is_long))
            tokens.extend(chunk.tokens)
            listed_at += count
        if rows > self.max_rows or (len(tokens) != rows and (chunks or self.max_positions)):
            raise ValueError(f"{rows} rows for {len(tokens)} tokens, where {self.max_rows} fit")
        return rows, tokens.tobytes(), table.tobytes(), blocks.tobytes()

    def _check(self, chunk: Chunk) -> None:
        if chunk.adapter is not None and not 0 <= chunk.adapter < self._storage.adapter_slots:
            raise ValueError(f"there is no adapter slot {chunk.adapter}")
        if self.max_positions and not 0 <= chunk.start < chunk.end <= self.max_positions:
            raise ValueError(f"{chunk} lies outside the KV cache")
