"""Running a forward pass on the GPU: op by op or, for decoding, as a CUDA graph."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rankwise.serve._kernels.cuda.batch import DeviceBatch, KernelLimits, most_numbers, pack
from rankwise.serve._kernels.cuda.transfer import upload, upload_into
from rankwise.serve._step import Chunk

# Past this many rows a step is long enough to hide the launches.
_LARGEST_GRAPH = 512

Pass = Callable[[DeviceBatch | None, Tensor], Tensor]


def graph_sizes(most_rows: int) -> list[int]:
    """Ascending. Up to 8 rows cost what one does; beyond, padding adds at most a half."""
    most_rows = min(most_rows, _LARGEST_GRAPH)
    sizes = [1, 2, 4, 8, 12, *range(16, 64, 8), *range(64, 256, 16), *range(256, most_rows, 32)]
    return [*(size for size in sizes if size < most_rows), most_rows]


class EagerProgram:
    def __init__(self, run: Pass, limits: KernelLimits, width: int, device: torch.device) -> None:
        self.run, self.limits, self.width, self.device = run, limits, width, device

    def __call__(self, chunks: Sequence[Chunk], rows: Tensor | None) -> Tensor:
        batch = None
        if chunks:
            packed = pack(chunks, self.limits)
            batch = packed.over(upload(packed.numbers, self.device))
            _check_rows(rows, len(batch.tokens))
        if rows is None:
            rows = torch.empty(0, self.width, device=self.device)
        return self.run(batch, rows.to(self.device).contiguous())


class GraphedProgram:
    """Replays a graph if every chunk has one token, padded to the next size that was captured.

    A graph holds addresses, so a step's inputs are copied to where the capture found them.
    """

    def __init__(
        self, eager: EagerProgram, sizes: Sequence[int], wait: Callable[[], object]
    ) -> None:
        """`wait` synchronizes the stream. A capture does too, but would miss a dead peer."""
        self._eager, self._sizes, self._wait = eager, sizes, wait
        capacity = most_numbers(sizes[-1], eager.limits)
        self._numbers = torch.zeros(capacity, dtype=torch.int32, device=eager.device)
        self._rows = torch.zeros(sizes[-1], eager.width, device=eager.device)
        # They never run at once, so the smaller can work in the memory of the largest.
        pool = torch.cuda.graph_pool_handle()
        self._graphs = {size: self._capture(size, pool) for size in reversed(sizes)}

    def _capture(
        self, size: int, pool: "torch.cuda._POOL_HANDLE"
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        packed = pack((), self._eager.limits, padding=size)
        upload_into(self._numbers[: len(packed.numbers)], packed.numbers)
        batch, rows = packed.over(self._numbers), self._rows[:size]
        self._eager.run(batch, rows)  # Triton, cuBLAS and NCCL can't set up inside a capture
        self._wait()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a communicator's watchdog, go on calling CUDA.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            output = self._eager.run(batch, rows)
        return graph, output

    def __call__(self, chunks: Sequence[Chunk], rows: Tensor | None) -> Tensor:
        count = len(chunks)
        if not 0 < count <= self._sizes[-1] or any(len(chunk.tokens) != 1 for chunk in chunks):
            return self._eager(chunks, rows)
        _check_rows(rows, count)
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        numbers = pack(chunks, self._eager.limits, padding=size - count).numbers
        upload_into(self._numbers[: len(numbers)], numbers)
        if rows is not None:
            self._rows[:count] = rows
        graph, output = self._graphs[size]
        graph.replay()
        return output[:count]


def _check_rows(rows: Tensor | None, tokens: int) -> None:
    if rows is not None and len(rows) != tokens:
        raise ValueError(f"{len(rows)} rows for {tokens} tokens")
