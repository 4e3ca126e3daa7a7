"""Reading slices of a model's weight files, and noticing when those files change."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import xxhash
from torch import Tensor

from rankwise.comm import SetupError
from rankwise.serve._errors import reason_of
from rankwise.serve._kernels.memory import bytes_of
from rankwise.serve._kernels.quantized import Quantized

Header = tuple[tuple[int, ...], str]  # a weight's shape and dtype
Checksums = Mapping[str, int]  # by file name

# The dtype of a matrix that `quantized` reads. Its shape is always [outputs, inputs].
QUANTIZED = "quantised"

_SAMPLES, _SAMPLE_BYTES = 32, 4096


def sample_checksum(path: Path) -> int:
    """Tells one checkpoint from another at once, but may miss a change to a few weights."""
    with as_setup_error(path), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        offsets = (size * index // _SAMPLES for index in range(_SAMPLES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in offsets)
    return xxhash.xxh3_64_intdigest(samples, seed=size)


class CheckpointReader(ABC):
    def __init__(self, folder: Path, files: Checksums) -> None:
        """`files` has each one's `sample_checksum`, from when the model was first read."""
        self.folder = folder
        self.headers: dict[str, Header] = {}
        self._stamps = {name: _stamp(folder / name) for name in files}
        self._hashes = {name: xxhash.xxh3_64() for name in files}
        self._file_of: dict[str, str] = {}
        for name in files:
            if sample_checksum(folder / name) != files[name]:
                raise self._changed(name)

    @abstractmethod
    def read(self, key: str, cuts: tuple[slice, ...]) -> Tensor:
        """Reads a slice of a weight of floats."""

    def quantized(self, key: str, outputs: range, inputs: range) -> Quantized:
        raise NotImplementedError(f"{key} is not quantised")

    def _checked(self, key: str, part: Tensor) -> Tensor:
        """Adds a part of a weight to its file's checksum."""
        self._hashes[self._file_of[key]].update(bytes_of(part).data)
        return part

    def _damaged(self, key: str, problem: str) -> SetupError:
        path = self.folder / self._file_of[key]
        return SetupError(f"{key} in {path} {problem}; fetch the file again")

    def _finite(self, key: str, scales: Tensor) -> Tensor:
        if not all(map(math.isfinite, scales.aminmax())):
            raise self._damaged(key, "has a scale that is not finite")
        return scales

    def verify(self, expected: Checksums | None) -> Checksums:
        """The checksums of every byte read. `expected` are those of the same reads, earlier."""
        found = {name: running.intdigest() for name, running in self._hashes.items()}
        for name in found:
            self._check_stamp(name)
            if expected is not None and found[name] != expected[name]:
                raise self._changed(name)
        return found

    def _check_stamp(self, name: str) -> None:
        """A write between two reads would mix two versions."""
        if _stamp(self.folder / name) != self._stamps[name]:
            raise self._changed(name)

    def _changed(self, name: str) -> SetupError:
        return SetupError(
            f"{self.folder / name} has changed since the model was first read, or differs between "
            "nodes; start again to serve the new weights, and save later ones to another folder"
        )


def _stamp(path: Path) -> tuple[int, int, int]:
    with as_setup_error(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def as_setup_error(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except expected as error:
        raise SetupError(f"cannot read {path} ({reason_of(error)}); fetch it again") from error
