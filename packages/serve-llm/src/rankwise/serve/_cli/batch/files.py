"""A batch's input and output files."""

import codecs
import contextlib
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import IO

from rankwise.comm import SetupError
from rankwise.serve._cli.batch.records import MAX_LINE_CHARACTERS, BatchResult
from rankwise.serve._cli.terminal import tell


def _local(path: str, flag: str) -> str:
    if path.startswith(("http://", "https://")):
        raise SetupError(f"Rankwise can't use a URL for {flag}; give a file, and move it with curl")
    return os.path.expanduser(path)


@contextlib.contextmanager
def input_lines(path: str) -> Iterator[Iterator[str]]:
    """Bytes that are not UTF-8 come as surrogates, and a line over the limit comes cut short."""
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(open(_local(path, "--input-file"), "rb"))
            if not file.seekable():  # a pipe, whose pauses would stall the requests under way
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            start = file.read(2)
            file.seek(0)
        except OSError as error:
            raise SetupError(f"cannot read {path} ({error.strerror}); check -i") from None
        if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise SetupError(f"{path} is in UTF-16; save it as UTF-8")
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        if not any(line.strip() for line in _bounded_lines(text)):
            raise SetupError(f"{path} has no requests; check -i")
        text.seek(0)
        yield _bounded_lines(text)


def _bounded_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(MAX_LINE_CHARACTERS)


class ResultFile:
    """Opened early, to check the path. What it held stays until there is a first result."""

    def __init__(self, path: str, input_path: str) -> None:
        self._path = _local(path, "--output-file")
        self.succeeded = self.failed = 0
        with self._explaining_failures():
            if os.path.isfile(self._path) and os.path.samefile(
                self._path, os.path.expanduser(input_path)
            ):
                raise SetupError(f"{path} is the input too; give -o another file")
            self._file = open(self._path, "ab")  # noqa: SIM115

    def write(self, result: BatchResult) -> None:
        with self._explaining_failures():
            is_first = not (self.succeeded or self.failed)
            if is_first and stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                self._file.truncate(0)
            self._file.write(result.record)
            self._file.flush()
        if result.problem is None:
            self.succeeded += 1
        else:
            self.failed += 1
            tell(result.problem)

    def close(self) -> None:
        with self._explaining_failures():
            self._file.close()

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write {self._path} ({error.strerror}); check -o") from None
