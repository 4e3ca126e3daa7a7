"""An all-gather of byte strings whose lengths differ, over one that needs equal lengths."""

from collections.abc import Callable

from torch import Tensor

from rankwise.comm.runtime.tensors import bytes_as_tensor, memory_of

_FIRST_BYTES = 1024
_LENGTH_BYTES = 8


def gather_bytes(mine: bytes, all_gather: Callable[[Tensor], Tensor]) -> list[bytes]:
    """Every rank's bytes. Short ones take one collective, and longer ones two.

    `all_gather` takes a CPU vector, and gives all ranks' in a row, on the CPU too.
    """
    framed = len(mine).to_bytes(_LENGTH_BYTES) + mine
    room = _FIRST_BYTES
    while True:
        received = all_gather(bytes_as_tensor(framed[:room].ljust(room, b"\0")))
        memory = memory_of(received)
        rows = [memory[start : start + room] for start in range(0, len(memory), room)]
        ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in rows]
        if max(ends) <= room:
            return [bytes(row[_LENGTH_BYTES:end]) for row, end in zip(rows, ends, strict=True)]
        room = max(ends)
