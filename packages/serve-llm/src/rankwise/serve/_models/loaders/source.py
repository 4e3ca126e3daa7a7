"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import glob
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rankwise.comm import SetupError
from rankwise.comm.runtime.platform import Place
from rankwise.serve._errors import reason_of

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "*.py"]
_ADAPTER = "adapter_config.json"
_INDEX = ".index.json"
_PICKLED = "pytorch_model.bin"
_SAFETENSORS = "model.safetensors"


class ModelSource:
    """Workers on other machines find the same files from it."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        has_weights: bool = True,
        *,
        download_dir: str | None = None,
        token: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        folder = Path(name).expanduser()
        self.is_local = folder.is_dir()
        self.name = str(folder.absolute()) if self.is_local else name
        self.revision, self.has_weights = revision, has_weights
        self.overrides = dict(overrides or {})  # of config.json
        # Absolute, since a worker may have another working directory.
        cache = str(Path(download_dir).expanduser().absolute()) if download_dir else None
        self.hub_options: dict[str, Any] = {"cache_dir": cache, "token": token}
        self._downloads: dict[str, Path] = {}  # by host
        if self.is_local and revision:
            raise SetupError(f"{name} is a folder, so it has no revision {revision}")

    def read_config(self) -> tuple[Path, dict[str, Any]]:
        """Where the config is, and what it says."""
        path = self.config_path()
        return path, read_json(path)

    def describe_mismatch(self, problem: str) -> str:
        return f"{self.folder()} {problem}; check that config.json belongs to these weights"

    def config_path(self) -> Path:
        """Fetches the config alone."""
        if self.is_local:
            if not (path := Path(self.name, "config.json")).exists():
                _refuse_adapter(path.parent)
                self._refuse_gguf(each.name for each in path.parent.iterdir())
            return path
        import huggingface_hub as hub

        try:
            path = Path(
                hub.hf_hub_download(
                    self.name, "config.json", revision=self.revision, **self.hub_options
                )
            )
        except hub.errors.RemoteEntryNotFoundError as error:
            _refuse_adapter(self._download([_ADAPTER]))
            self._refuse_gguf(self._hub_files())
            raise SetupError(f"{self.name} has no config.json; is it a model?") from error
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise SetupError(
                f"cannot download {self.name}: {reason_of(error)}; give another --download-dir"
            ) from error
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
            folder = self._download(_SMALL_FILES)
            if self.has_weights:
                _refuse_adapter(folder)
                for main in _main_files(folder, self.overrides):
                    # The single file first, since an index beside it may be stale.
                    self._complete(folder, [main])
                    if _files_of(folder, main):
                        break
                self._complete(folder, weight_files(folder, self.overrides))
            self._downloads[host] = folder
        return self._downloads[host]

    def _refuse_gguf(self, names: Iterable[str]) -> None:
        if found := sorted(name for name in names if name.endswith(".gguf")):
            raise SetupError(
                f"{self.name} has GGUF files and no config.json; name one, as in "
                f"{self.name}/{found[0]}, or its type after a colon, as in {self.name}:Q4_K_M"
            )

    def _hub_files(self) -> list[str]:
        """Empty if the hub can't be asked. A download then says why."""
        from huggingface_hub import HfApi

        with contextlib.suppress(Exception):
            api = HfApi(token=self.hub_options["token"])
            return api.list_repo_files(self.name, revision=self.revision)
        return []

    def _complete(self, folder: Path, names: list[str]) -> None:
        if missing := [name for name in names if not (folder / name).exists()]:
            self._download([glob.escape(name) for name in missing])

    def _download(self, patterns: list[str], ignored: list[str] | None = None) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm.auto import tqdm

        class OnTerminalsOnly(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **{**kwargs, "disable": None, "leave": False})

        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                tqdm_class=OnTerminalsOnly,
                **self.hub_options,
            )
        except Exception as error:
            raise SetupError(f"cannot download {self.name}: {reason_of(error)}") from error
        return Path(folder)


def weight_files(folder: Path, overrides: Mapping[str, Any]) -> list[str]:
    """The weight files that transformers would read."""
    _refuse_adapter(folder)
    mains = _main_files(folder, overrides)
    for main in mains:
        if files := _files_of(folder, main):
            return files
    raise SetupError(
        f"{folder} has no {' or '.join(mains)}; save the model with save_pretrained, or name a "
        ".gguf file itself"
    )


def _files_of(folder: Path, main: str) -> list[str]:
    """That file, the shards that its index names, or nothing."""
    if (folder / main).exists() and not main.endswith(_INDEX):
        return [main]
    if not (index := folder / (main.removesuffix(_INDEX) + _INDEX)).exists():
        return []
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise SetupError(f"{index} has no weight_map; fetch it again")
    return sorted({_inside_folder(name, index) for name in shards.values()})


def _main_files(folder: Path, overrides: Mapping[str, Any]) -> list[str]:
    config = folder / "config.json"
    named = {**read_json(config), **overrides}.get("transformers_weights")
    return [_SAFETENSORS, _PICKLED] if named is None else [_inside_folder(named, config)]


def _inside_folder(name: object, named_in: Path) -> str:
    if not isinstance(name, str) or os.path.normpath(name).split("/")[0] in ("", ".", ".."):
        raise SetupError(f"{named_in} names {name!r:.200}, which is no file of its folder")
    return name


def _refuse_adapter(folder: Path) -> None:
    if (folder / _ADAPTER).exists():
        raise SetupError(
            f"{folder} has a PEFT adapter ({_ADAPTER}), which is not supported; merge it with "
            "PEFT's merge_and_unload and save to a new folder, or move it away to serve without it"
        )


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
