"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rankwise.comm import SetupError
from rankwise.comm.runtime.platform import Place
from rankwise.serve._errors import reason_of

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "*.py"]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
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
                _refuse_run_folder(path.parent)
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

    def adapter_folder(self) -> Path | None:
        """If there is a PEFT adapter here, fetches it and any tokenizer, but no other weights."""
        if self.is_local:
            return Path(self.name) if os.path.lexists(Path(self.name, ADAPTER_CONFIG)) else None
        try:
            folder = self._download([ADAPTER_CONFIG, "config.json"])  # it warns if none matches
        except SetupError:
            self.config_path()  # whose error has the remedy
            raise
        if not (folder / ADAPTER_CONFIG).exists():
            return None
        self.revision = folder.name
        self._download([*_SMALL_FILES, ADAPTER_WEIGHTS[0]])
        if not (folder / ADAPTER_WEIGHTS[0]).exists():
            self._download([ADAPTER_WEIGHTS[1]])
        return folder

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
    return sorted({inside_folder(name, index) for name in shards.values()})


def _main_files(folder: Path, overrides: Mapping[str, Any]) -> list[str]:
    config = folder / "config.json"
    named = {**read_json(config), **overrides}.get("transformers_weights")
    return [_SAFETENSORS, _PICKLED] if named is None else [inside_folder(named, config)]


def inside_folder(name: object, named_in: Path) -> str:
    if not isinstance(name, str) or os.path.normpath(name).split("/")[0] in ("", ".", ".."):
        raise SetupError(f"{named_in} names {name!r:.200}, which is no file of its folder")
    return name


def holds_model(folder: Path) -> bool:
    if not (folder / "config.json").exists():
        return False
    return any(_files_of(folder, main) for main in _main_files(folder, {}))


def find_adapter(name: str, download_dir: str | None, token: str | None) -> Path:
    """An adapter's folder, from its path or its name on the hub."""
    try:
        source = ModelSource(name, download_dir=download_dir, token=token)
    except (OSError, ValueError, RuntimeError) as error:  # such as a name that is too long
        raise SetupError(f"{name!r:.200} is no adapter's folder: {reason_of(error)}") from error
    if not (source.is_local or _HUB_NAME.fullmatch(name)) or os.path.isfile(name):
        raise SetupError(f"there is no folder {name}; name the one that has {ADAPTER_CONFIG}")
    if (folder := source.adapter_folder()) is None:
        _refuse_run_folder(Path(source.name))
        raise SetupError(f"{name} has no {ADAPTER_CONFIG}; save the adapter with save_pretrained")
    return folder


def _refuse_run_folder(folder: Path) -> None:
    saved = [each.parent for each in folder.glob("checkpoint-*/*config.json")]
    if latest := max(saved, key=lambda each: (len(each.name), each.name), default=None):
        raise SetupError(f"{folder} holds a Trainer's checkpoints; name one, such as {latest}")


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(
            f"cannot read {path}: {error.strerror}; is this a model's folder?"
        ) from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
