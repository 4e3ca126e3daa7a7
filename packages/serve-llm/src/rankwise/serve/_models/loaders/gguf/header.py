"""What a GGUF file, or a split one, says about itself, checked before any weight is read."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rankwise.comm import SetupError
from rankwise.serve._models.loaders.checkpoint import as_setup_error
from rankwise.serve._models.loaders.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES

T = TypeVar("T")

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_TYPES = [*FLOAT_TYPES, *BLOCK_TYPES]


@dataclass(frozen=True)
class GgufTensor:
    file: str
    offset: int
    size: int
    shape: tuple[int, ...]  # as torch has it
    type: str


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    files: list[str]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        return self.checked(key, self.metadata.get(key, default), kind)

    def checked(self, key: str, value: object, kind: type[T]) -> T:
        if kind is float and isinstance(value, int):
            value = float(value)
        if not isinstance(value, kind):
            raise self.invalid(f"lacks {key}" if value is None else f"has {key} as {value!r:.80}")
        return value

    def invalid(self, problem: str) -> SetupError:
        return SetupError(f"{self.path} {problem}; fetch or convert it again")

    def bytes_of(self, name: str) -> NDArray[np.uint8]:
        """The file is mapped for this one tensor, so its pages don't add up in the process."""
        tensor = self.tensors[name]
        with as_setup_error(path := self.path.with_name(tensor.file), ValueError):
            # Copy-on-write, as torch takes only arrays that it could write to.
            return np.asarray(np.memmap(path, np.uint8, "c", tensor.offset, tensor.size))

    def commonest(self, types: Mapping[str, object]) -> str | None:
        """Which of those types the most weights of matrices have."""
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.type in types and len(tensor.shape) > 1:
                counts[tensor.type] += math.prod(tensor.shape)
        return max(counts, key=counts.__getitem__, default=None)

    @property
    def quantization(self) -> str | None:
        """The name of llama.cpp's mix, such as Q4_K_M."""
        from gguf import LlamaFileType

        if (commonest := self.commonest(BLOCK_TYPES)) is None:
            return None
        names = {int(each): each.name.removeprefix("MOSTLY_") for each in LlamaFileType}
        named = names.get(self.get("general.file_type", int, 0), "")
        return named if "Q" in named else commonest


def read_header(path: Path) -> GgufHeader:
    """`path` is the only file, or the first part."""
    header = _read_file(path)
    count, named = header.get("split.count", int, 0), PART.search(path.name)
    if count > 1 and not (named and int(named[2]) == count):
        raise SetupError(
            f"{path} is one of {count} parts; keep them in one folder, under the names that "
            f"llama-gguf-split gave them, such as model-00001-of-{count:05}.gguf"
        )
    files, tensors = [path.name], dict(header.tensors)
    for index in range(1, count):
        part = _read_file(
            path.with_name(PART.sub(f"-{index + 1:05}-of-{count:05}.gguf", path.name))
        )
        if part.get("split.no", int) != index or part.tensors.keys() & tensors.keys():
            raise part.invalid(f"is not part {index + 1} of {path.name}")
        files += part.files
        tensors |= part.tensors
    if count > 1 and len(tensors) != header.get("split.tensors.count", int):
        raise header.invalid("has parts that belong to another file")
    header = GgufHeader(path, files, header.metadata, tensors)
    if problem := next(_inconsistencies(tensors), None):
        raise header.invalid(problem)
    if others := sorted({tensor.type for tensor in tensors.values()} - {*_TYPES}):
        raise _unsupported_type(path, " and ".join(others))
    return header


def _unsupported_type(path: Path, name: str) -> SetupError:
    return SetupError(
        f"{path} has weights of type {name}, which is not supported; take a file such as Q4_K_M, "
        f"with only these types: {', '.join(_TYPES)}"
    )


def _read_file(path: Path) -> GgufHeader:
    from rankwise.serve._models.loaders.gguf.parser import Parser, UnknownTypeError

    with as_setup_error(path, ValueError, LookupError, ArithmeticError):
        with path.open("rb") as file:
            if (start := file.read(24))[:4] != b"GGUF":
                raise SetupError(
                    f"{path} is not a GGUF file: it starts with {start!r}. Fetch it again or, for "
                    "safetensors, give the model's folder"
                )
        try:
            with np.errstate(over="raise"):
                parser = Parser(path)
        except UnknownTypeError as error:
            raise _unsupported_type(path, str(error)) from None
        metadata = {name: field.contents() for name, field in parser.fields.items()}
    tensors = {
        each.name: GgufTensor(
            path.name,
            each.data_offset,
            each.n_bytes,
            tuple(reversed(each.shape.tolist())),
            each.tensor_type.name,
        )
        for each in parser.tensors
    }
    return GgufHeader(path, [path.name], metadata, tensors)


def _inconsistencies(tensors: Mapping[str, GgufTensor]) -> Iterator[str]:
    in_order = sorted(tensors.items(), key=lambda item: (item[1].file, item[1].offset))
    for name, tensor in in_order:
        if not tensor.size or tensor.offset % 4:
            yield f"has {name!r:.200} empty or misaligned"
    for (name, before), (other, after) in itertools.pairwise(in_order):
        if before.file == after.file and before.offset + before.size > after.offset:
            yield f"has {name!r:.200} and {other!r:.200} in the same bytes"
