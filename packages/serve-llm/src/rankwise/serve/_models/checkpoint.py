"""Reading slices of a folder's safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from rankwise.serve._errors import SetupError, reason_of
from rankwise.serve._models.source import read_json

Header = tuple[tuple[int, ...], str]  # a weight's shape and dtype


class Checkpoint:
    def __init__(self, folder: Path, optional_prefix: str) -> None:
        self.folder, self._prefix = folder, optional_prefix
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists():
            files = {"model.safetensors"}
        elif index.exists():
            files = set(read_json(index).get("weight_map", {}).values())
        else:
            raise SetupError(
                f"{folder} has no model.safetensors; save the model with save_pretrained"
            )
        self._places: dict[str, tuple[Path, str]] = {}
        self.headers: dict[str, Header] = {}
        for name in sorted(files):
            with _opened(folder / name) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part, short = file.get_slice(key), key.removeprefix(optional_prefix)
                    self._places[short] = (folder / name, key)
                    self.headers[key] = (tuple(part.get_shape()), part.get_dtype())

    def read(self, name: str) -> Tensor:
        """The file is mapped for this one weight, so its pages don't add up in the process."""
        path, key = self._places[name.removeprefix(self._prefix)]
        with _opened(path) as file:
            whole: Tensor = file.get_tensor(key)  # a view of the mapping: nothing is read yet
        return whole


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise SetupError(f"cannot read {path} ({reason_of(error)}); fetch it again") from error
