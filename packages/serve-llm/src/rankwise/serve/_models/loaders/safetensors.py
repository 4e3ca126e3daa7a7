"""Reading slices of a folder's safetensors files, or of its `pytorch_model.bin`."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from rankwise.serve._models.loaders.checkpoint import (
    CheckpointReader,
    Checksums,
    Header,
    as_setup_error,
)
from rankwise.serve._models.loaders.pickled import load_pickled

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
}


class SafetensorsReader(CheckpointReader):
    def __init__(self, folder: Path, files: Checksums) -> None:
        super().__init__(folder, files)
        # Unpickling takes too long to do for each weight. Two, as a layer may straddle files.
        self._pickled = functools.lru_cache(2)(load_pickled)
        for name in sorted(files):  # as in transformers, the last file that has a weight counts
            for key, header in self._headers_in(folder / name):
                self._file_of[key], self.headers[key] = name, header
        self._pickled.cache_clear()  # the frontend keeps a reader, and needs only the headers

    def _headers_in(self, path: Path) -> Iterator[tuple[str, Header]]:
        if path.suffix == ".bin":
            for key, tensor in self._pickled(path).items():
                yield key, (tuple(tensor.shape), _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)))
            return
        with _opened(path) as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                part = file.get_slice(key)
                yield key, (tuple(part.get_shape()), part.get_dtype())

    def view(self, key: str) -> Tensor:
        """The file is mapped for this one weight, so its pages don't add up in the process."""
        self._check_stamp(self._file_of[key])
        if (path := self.folder / self._file_of[key]).suffix == ".bin":
            return self._pickled(path)[key]
        with _opened(path) as file:
            whole: Tensor = file.get_tensor(key)  # nothing is read yet
        return whole

    def verify(self, expected: Checksums | None) -> Checksums:
        self._pickled.cache_clear()
        return super().verify(expected)

    def read(self, key: str, cuts: tuple[slice, ...]) -> Tensor:
        return self._checked(key, self.view(key)[cuts].contiguous())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with (
        as_setup_error(path, safetensors.SafetensorError),
        safetensors.safe_open(path, framework="pt") as file,
    ):
        yield file
