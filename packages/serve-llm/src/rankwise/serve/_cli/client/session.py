"""Taking turns with a server, from a terminal or a pipe."""

import contextlib
import io
import sys
import time
from collections.abc import Iterator
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._cli.client.chunks import STREAM_FIELDS, CallError, ChunkReader
from rankwise.serve._cli.client.display import AnswerDisplay, speed_line
from rankwise.serve._cli.client.remote import (
    RemoteServer,
    Unreachable,
    checked_url,
    request_headers,
)
from rankwise.serve._cli.terminal import tell
from rankwise.serve._log import log


def connect(
    url: str,
    api_key: str | None,
    timeout: float,
    model: str | None,
    max_tokens: int | None,
    temperature: float | None,
) -> tuple[RemoteServer, dict[str, Any]]:
    """Returns the server, and the fields that every request has."""
    server = RemoteServer(checked_url(url, "--url"), request_headers(api_key, {}), timeout)
    model = model or server.first_model("--model-name").id
    fields = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    return server, {name: value for name, value in fields.items() if value is not None}


class CompletionSession:
    greeting = "Enter a prompt to complete."

    def __init__(self, server: RemoteServer, fields: dict[str, Any], shows_stats: bool) -> None:
        self._server, self.fields, self._shows_stats = server, fields, shows_stats

    def take_turn(self, text: str) -> None:
        self._stream("/completions", {"prompt": text}, [])

    def obeys(self, line: str) -> bool:
        """Whether a typed line was a command, which has now been carried out."""
        return False

    def _stream(self, path: str, request: dict[str, Any], said: list[str]) -> None:
        """Shows the answer, and adds its text to `said` as it comes."""
        reader, display = ChunkReader(), AnswerDisplay()
        start, first_token = time.perf_counter(), None
        try:
            with self._server.events(path, self.fields | STREAM_FIELDS | request) as events:
                for piece in filter(None, map(reader.read, events)):
                    if piece.has_token and first_token is None:
                        first_token = time.perf_counter() - start
                    said.append(piece.text)
                    display.show(piece)
            reader.check_whole()
        finally:
            display.end(reader.finish_reason is not None)
        if reader.finish_reason == "length" and "max_tokens" not in self.fields:
            log("(cut off by the context, or by the server's default for --max-tokens)")
        if self._shows_stats:
            seconds = time.perf_counter() - start
            log(speed_line(first_token, seconds, reader.usage.completion_tokens))


class ChatSession(CompletionSession):
    greeting = "Enter a message, or /clear to start over."

    def __init__(
        self, server: RemoteServer, fields: dict[str, Any], shows_stats: bool, system: str | None
    ) -> None:
        super().__init__(server, fields, shows_stats)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._history = self._opening

    def take_turn(self, text: str) -> None:
        """A failed turn leaves no trace. An interrupted one keeps what was shown of its answer."""
        asked, said = [*self._history, {"role": "user", "content": text}], list[str]()
        try:
            self._stream("/chat/completions", {"messages": asked}, said)
        except KeyboardInterrupt:
            if any(said):
                self._remember(asked, said)
            raise
        self._remember(asked, said)

    def _remember(self, asked: list[dict[str, str]], said: list[str]) -> None:
        self._history = [*asked, {"role": "assistant", "content": "".join(said)}]

    def obeys(self, line: str) -> bool:
        if is_command := line.strip() == "/clear":
            self._history = self._opening
        return is_command


def run(session: CompletionSession, quick: str | None) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if quick is not None:
        session.take_turn(quick)
        return 0
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise SetupError("standard input is closed; give the text with --quick")
    if sys.stdin.isatty():
        sys.stdin.reconfigure(errors="surrogateescape")  # the server then refuses that turn
        _run_in_terminal(session)
        return 0
    status = 0
    for number, line in _piped_lines(sys.stdin):
        try:
            session.take_turn(line)
        except Unreachable:
            raise
        except CallError as error:
            log(f"error: line {number}: {error}")
            status = 1
    return status


def _piped_lines(pipe: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    pipe.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        for number, line in enumerate(pipe, 1):
            if line.strip():
                yield number, line.removesuffix("\n")
    except UnicodeDecodeError:
        raise SetupError("standard input is not UTF-8; convert it, as with iconv") from None


def _run_in_terminal(session: CompletionSession) -> None:
    if sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # some builds of Python lack it
            import readline  # noqa: F401  (gives `input` line editing and history)
    tell(f"Using model: {session.fields['model']}")
    log(f"{session.greeting} Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            if (line := _typed_line()).strip() and not session.obeys(line):
                session.take_turn(line)
        except CallError as error:
            log(f"error: {error}")
        except KeyboardInterrupt:
            log("")
        except EOFError:
            log("")
            return


def _typed_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
    return input()
