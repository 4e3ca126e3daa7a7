"""Reading slices of a folder's safetensors files."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from rankwise.serve._errors import SetupError, first_line
from rankwise.serve._models.source import read_json

_FLOATS = ("F32", "F16", "BF16", "F64")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists():
            files = {"model.safetensors"}
        elif index.exists():
            files = set(read_json(index).get("weight_map", {}).values())
        else:
            raise SetupError(
                f"{folder} has no model.safetensors; save the model with save_pretrained"
            )
        self._files: dict[str, Path] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for name in sorted(files):
            with _opened(folder / name) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part = file.get_slice(key)
                    self._files[key] = folder / name
                    self._headers[key] = (tuple(part.get_shape()), part.get_dtype())

    def check(self, shapes: Mapping[str, tuple[int, ...]], optional: Collection[str]) -> None:
        """Raises unless the weights are exactly `shapes`, give or take the `optional` ones."""
        for name, shape in shapes.items():
            if name not in self._headers:
                raise self._misfit(f"lacks the weight {name}")
            found, dtype = self._headers[name]
            if found != shape or dtype not in _FLOATS:
                raise self._misfit(f"has {name} as {found} of {dtype}, not {shape} of floats")
        for name in self._headers:
            if name not in shapes and name not in optional:
                raise self._misfit(f"has the weight {name}, which the model has no place for")

    def _misfit(self, problem: str) -> SetupError:
        return SetupError(
            f"{self._folder} {problem}; check that config.json belongs to these weights"
        )

    def read(self, name: str, *ranges: range) -> Tensor:
        """The part of a weight that `ranges` pick along its first dimensions.

        The file is mapped for this one read, so its pages don't add up in the process.
        """
        with _opened(self._files[name]) as file:
            whole: Tensor = file.get_tensor(name)  # a view of the mapping: nothing is read yet
        return whole[tuple(slice(each.start, each.stop) for each in ranges)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise SetupError(f"cannot read {path} ({first_line(error)}); fetch it again") from error
