"""Reading slices of a folder's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from rankwise.serve._models.loaders.checkpoint import CheckpointReader, Checksums, as_setup_error


class SafetensorsReader(CheckpointReader):
    def __init__(self, folder: Path, files: Checksums) -> None:
        super().__init__(folder, files)
        for name in sorted(files):  # as in transformers, the last file that has a weight counts
            with _opened(folder / name) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part = file.get_slice(key)
                    self._file_of[key] = name
                    self.headers[key] = (tuple(part.get_shape()), part.get_dtype())

    def view(self, key: str) -> Tensor:
        """The file is mapped for this one weight, so its pages don't add up in the process."""
        with _opened(self.folder / self._file_of[key]) as file:
            whole: Tensor = file.get_tensor(key)  # nothing is read yet
        self._check_stamp(self._file_of[key])
        return whole

    def read(self, key: str, cuts: tuple[slice, ...]) -> Tensor:
        return self._checked(key, self.view(key)[cuts].contiguous())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with (
        as_setup_error(path, safetensors.SafetensorError),
        safetensors.safe_open(path, framework="pt") as file,
    ):
        yield file
