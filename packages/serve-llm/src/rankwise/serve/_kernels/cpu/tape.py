"""A recorded forward pass, and its replay: one native call for each run of ops."""

import enum
import struct
from array import array
from collections.abc import Sequence

from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._kernels import _native
from rankwise.serve._step import Chunk, blocks_for

Field = Tensor | int | float | None


class Kind(enum.IntEnum):
    """As in `native/ops.h`."""

    EMBED, ADD_POSITIONS, NORM, LAYER_NORM, LINEAR, GATED, GELU = range(7)
    EXACT_LINEAR, ADD_EXACT, ROTARY, ATTENTION = range(7, 11)


class Tape:
    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        # What the recorded ops can address. None: they don't use the batch's positions at all.
        self.max_positions: int | None = None
        self.cache_blocks = 0
        self._runs: list[tuple[bytes, Tensor | None]] = [(b"", None)]
        self._kept: list[Tensor] = []

    def limit_to(self, positions: int, cache_blocks: int) -> None:
        self.max_positions = min(positions, self.max_positions or positions)
        self.cache_blocks = cache_blocks

    def record(self, kind: Kind, *fields: Field) -> None:
        op = struct.pack("q", kind)
        for field in fields:
            if isinstance(field, Tensor):
                assert field.is_cpu
                assert field.is_contiguous()
                self._kept.append(field)
                field = field.data_ptr()
            op += (
                struct.pack("d", field)
                if isinstance(field, float)
                else struct.pack("q", field or 0)
            )
        self._runs[-1] = (self._runs[-1][0] + op.ljust(_native.OP_BYTES, b"\0"), None)

    def record_allreduce(self, buffer: Tensor) -> None:
        self._runs[-1:] = [(self._runs[-1][0], buffer), (b"", None)]

    def replay(
        self,
        machine: "_native.Machine",
        group: Communicator | None,
        chunks: Sequence[Chunk],
        rows: int,
    ) -> None:
        batch = self._pack(chunks, rows)
        whole, used = None, None
        for ops, buffer in self._runs:
            _native.run(machine, ops, batch)
            if buffer is not None and group is not None:
                if buffer is not whole or used is None:
                    whole, used = buffer, buffer[:rows]
                group.allreduce(used)

    def _pack(self, chunks: Sequence[Chunk], rows: int) -> tuple[int, bytes, bytes, bytes]:
        """The kernels trust this, so it is checked here."""
        tokens, table, blocks = array("i"), array("i"), array("i")
        for chunk in chunks:
            if self.max_positions is not None and not (
                0 <= chunk.start < chunk.end <= self.max_positions
                and len(chunk.blocks) >= blocks_for(chunk.end)
                and 0 <= min(chunk.blocks) <= max(chunk.blocks) < self.cache_blocks
            ):
                raise ValueError(f"{chunk} lies outside the KV cache")
            table.extend((len(tokens), len(chunk.tokens), chunk.start, len(blocks)))
            tokens.extend(chunk.tokens)
            blocks.extend(chunk.blocks)
        if rows > self.max_rows or (len(tokens) != rows and (chunks or self.max_positions)):
            raise ValueError(f"{rows} rows for {len(tokens)} tokens, where {self.max_rows} fit")
        return rows, tokens.tobytes(), table.tobytes(), blocks.tobytes()
