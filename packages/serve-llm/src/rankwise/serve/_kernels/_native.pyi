from typing import NewType

PANEL: int
ATTENTION_ROWS: int
OP_BYTES: int

Machine = NewType("Machine", object)

def can_run(instruction_set: str, /) -> bool: ...
def open_machine(instruction_set: str, threads: int, /) -> Machine:
    """A thread pool and a choice of kernels, for one caller at a time."""

def run(machine: Machine, ops: bytes, batch: tuple[int, bytes, bytes, bytes], /) -> None:
    """`batch` is a row count, then int32 tokens, chunks and blocks. Nothing is checked."""
