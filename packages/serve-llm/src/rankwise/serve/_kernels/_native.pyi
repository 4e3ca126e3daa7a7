from typing import NewType

from numpy import ndarray

PANEL: int
GROUP: int
ACTIVATIONS_BYTES: int
ATTENTION_ROWS: int
OP_BYTES: int
ADAPTER_BYTES: int
MOST_RANK: int

Machine = NewType("Machine", object)

def can_run(instruction_set: str, /) -> bool: ...
def open_machine(instruction_set: str, threads: int, /) -> Machine:
    """A thread pool and a choice of kernels, for one caller at a time."""

def run(
    machine: Machine,
    ops: bytes,
    batch: tuple[int, bytes, bytes, bytes],
    allreduce: object | None,
    /,
) -> None:
    """`batch` is a row count, then int32 tokens, chunks and blocks. Nothing is checked.

    `allreduce` is a communicator's capsule, which ALLREDUCE ops need. Its errors are raised here.
    """

def exponentiate(instruction_set: str, floats: ndarray, /) -> None:
    """In place, on float32. Unlike NumPy's, it gives the same bits on every CPU."""

# These raise ValueError unless the arrays are contiguous and of exactly the right sizes.
def pack_panels(
    panels: ndarray, offset: int, shape: tuple[int, int, int, int, int], /, *rows: ndarray | None
) -> None:
    """Writes the fields of a `Rows` as an `integers_t`, from `offset` bytes into each panel.

    `shape` counts the rows, the groups, a code's bits, a span's groups, and the groups of the first
    span that are left out.
    """

def unpack_gguf(gguf_type: int, blocks: ndarray, codes: ndarray, /) -> None:
    """One unsigned byte for each weight, in order."""

def quantize_gguf(gguf_type: int, floats: ndarray, blocks: ndarray, /) -> None:
    """From float32 to Q8_0 or Q4_0."""
