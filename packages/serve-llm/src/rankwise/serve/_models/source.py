"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from rankwise.comm._place import Place
from rankwise.serve._errors import SetupError, reason_of

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "*.py"]


class ModelSource:
    """Workers on other machines find the same files from `name` and `revision`."""

    def __init__(self, name: str, revision: str | None = None, has_weights: bool = True) -> None:
        folder = Path(name).expanduser()
        self.is_local = folder.is_dir()
        self.name = str(folder.absolute()) if self.is_local else name
        self.revision = revision
        self._patterns = _SMALL_FILES + ["model*.safetensors"] * has_weights
        self._downloads: dict[str, Path] = {}  # by host
        if self.is_local and revision:
            raise SetupError(f"{name} is a folder, so it has no revision {revision}")

    def config_path(self) -> Path:
        """Fetches the config alone."""
        if self.is_local:
            return Path(self.name, "config.json")
        import huggingface_hub as hub

        try:
            path = Path(hub.hf_hub_download(self.name, "config.json", revision=self.revision))
        except Exception as error:
            raise SetupError(
                f"{self.name} is not a folder, and can't be had from the Hugging Face hub "
                f"({reason_of(error)}); check the name, and set HF_TOKEN if the model is gated"
            ) from error
        self.revision = path.parent.name  # the commit, so that all ranks load the same one
        return path

    def folder(self) -> Path:
        """Downloads what is missing."""
        if self.is_local:
            if not Path(self.name).is_dir():
                raise SetupError(f"{self.name} is missing here; every node needs it at that path")
            return Path(self.name)
        host = Place.here().host
        if host not in self._downloads:
            self._downloads[host] = self._download()
        return self._downloads[host]

    def _download(self) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm.auto import tqdm

        class OnTerminalsOnly(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **{**kwargs, "disable": None, "leave": False})

        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=self._patterns,
                tqdm_class=OnTerminalsOnly,
            )
        except Exception as error:
            raise SetupError(f"cannot download {self.name}: {reason_of(error)}") from error
        return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(
            f"cannot read {path}: {error.strerror}; is this a model's folder?"
        ) from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
