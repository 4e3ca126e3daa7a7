"""Finding a GGUF file: by its path, or by its name or type in a folder or on the hub."""

import glob
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rankwise.comm import SetupError
from rankwise.comm.runtime.platform import Place
from rankwise.serve._models.loaders.gguf.config import config_of
from rankwise.serve._models.loaders.gguf.header import PART, read_header
from rankwise.serve._models.loaders.source import ModelSource

_TYPE = re.compile(r"(.+):([\w-]+)")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)")
_FIRST_PART = r"-00001-of-\2.gguf"
_VISION_ENCODERS = "*mmproj*"


def source_of(name: str, *arguments: Any, **options: Any) -> ModelSource:
    """Takes what `ModelSource` does."""
    path = Path(name).expanduser()
    if path.is_file():
        return GgufSource(str(path.parent), _file_patterns(path.name), *arguments, **options)
    if not path.is_dir():
        if named := _TYPE.fullmatch(name):
            return GgufSource(named[1], _type_patterns(named[2]), *arguments, **options)
        if (named := _ON_HUB.fullmatch(name)) and not Path(named[1]).parent.is_dir():
            return GgufSource(named[1], _file_patterns(named[2]), *arguments, **options)
        if name.endswith(".gguf"):
            raise SetupError(f"there is no file {path.absolute()}")
    return ModelSource(name, *arguments, **options)


def _file_patterns(name: str) -> tuple[str, list[str]]:
    """What was asked for, and the patterns of its files. Any part stands for them all."""
    return name, [PART.sub(r"-?????-of-\2.gguf", glob.escape(name))]


def _type_patterns(kind: str) -> tuple[str, list[str]]:
    any_case = "".join(f"[{x.lower()}{x.upper()}]" if x.isalpha() else x for x in kind)
    ends = (".gguf", "-?????-of-?????.gguf")
    return kind, [f"{start}{any_case}{end}" for start in ("", "*[-._/]") for end in ends]


class GgufSource(ModelSource):
    def __init__(
        self, place: str, wanted: tuple[str, list[str]], *arguments: Any, **options: Any
    ) -> None:
        """`place` is a folder or a repository. The `name` of a local file is its path."""
        super().__init__(place, *arguments, **options)
        self._asked, self._patterns = wanted
        self._root = Path(self.name)
        self._first = self._find()
        if self.is_local:
            self.name = str(self._root / self._first)
        self.header = read_header(self.folder() / Path(self._first).name)

    def _find(self) -> str:
        """The file or its first part. From then on, only that one's patterns are downloaded."""
        if self.is_local and (self._root / self._asked).is_file():
            return PART.sub(_FIRST_PART, self._asked)
        names = self._listing()
        firsts = {PART.sub(_FIRST_PART, name) for name in names if self._is_wanted(name)}
        # Some repositories have a file both whole and in parts.
        firsts -= {x for x in firsts if PART.search(x) and PART.sub(".gguf", x) in firsts}
        if len(firsts) == 1:
            _, self._patterns = _file_patterns(first := firsts.pop())
            return first
        choices = ", ".join(sorted(firsts or names))
        raise SetupError(
            f"{self.name} has {len(firsts) or 'no'} GGUF files for {self._asked}"
            + (f"; name one of these, as {self.name}/FILE: {choices:.2000}" if choices else "")
        )

    def _listing(self) -> list[str]:
        """Offline, the hub's cache answers."""
        if not self.is_local and (names := self._hub_files()):
            return [name for name in names if name.endswith(".gguf")]
        root = self._fetch()
        return [
            str(x.relative_to(root)) for each in ("*.gguf", "*/*.gguf") for x in root.glob(each)
        ]

    def _is_wanted(self, name: str) -> bool:
        is_match = any(fnmatchcase(name, pattern) for pattern in self._patterns)
        return is_match and not fnmatchcase(name, _VISION_ENCODERS)

    def _fetch(self) -> Path:
        if self.is_local:
            return self._root
        if (host := Place.here().host) not in self._downloads:
            self._downloads[host] = self._download(self._patterns, [_VISION_ENCODERS])
            self.revision = self._downloads[host].name  # the commit, so that all ranks load it
        return self._downloads[host]

    def folder(self) -> Path:
        if not (path := self._fetch() / self._first).exists():
            raise SetupError(f"{path} is missing here; every node needs it at that path")
        return path.parent

    def __getstate__(self) -> dict[str, Any]:
        """Workers don't need the vocabulary."""
        kept = {k: v for k, v in self.header.metadata.items() if not k.startswith("tokenizer.")}
        return vars(self) | {"header": replace(self.header, metadata=kept)}

    def read_config(self) -> tuple[Path, dict[str, Any]]:
        return self.header.path, config_of(self.header)

    def describe_mismatch(self, problem: str) -> str:
        return str(self.header.invalid(problem))
