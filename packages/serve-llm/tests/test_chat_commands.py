"""`rankwise chat` and `complete`, against a scripted server."""

import contextlib
import fcntl
import os
import pty
import select
import socket
import termios

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from rankwise.comm import RankwiseError
from rankwise.serve._cli import chat, complete
from rankwise.serve._cli.terminal import printable
from testkit.processes import eventually, started
from testkit.scripted_server import DONE, Refused, delta, scripted_server, usage
from testkit.servers import RANKWISE


@pytest.fixture
def server():
    def script(body):
        if "prompt" in body:
            return [{"choices": [{"text": body["prompt"].upper()}]}, usage(1, 7), DONE]
        said = body["messages"][-1]["content"]
        if said == "long":
            raise Refused(400, "the context\nis full\x1b[2J")
        return {
            "think": [delta(reasoning="a", reasoning_content="a"), delta(reasoning_content="b")],
            "escape": [delta(content="\x1b"), delta(content="]0;x\x07\x9b2J\r\n")],
            "break": [delta(content="half"), {"error": {"message": "a worker died"}}],
            "stall": [delta(content="so far"), server.stall],
        }.get(said, []) + ([] if said == "cut" else [delta("stop", content=said.upper()), DONE])

    with scripted_server(script) as server:
        yield server


def invoke(command, url, *flags, **options):
    app = typer.Typer()
    app.command(cls=command.command_class)(command)
    return CliRunner().invoke(
        app, ["--url", f"{url}/v1", *flags], catch_exceptions=False, **options
    )


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_piped_lines_are_one_conversation_without_its_failed_turns(server):
    lines = "\ufeffone\r\n\r\nlong\r\nbreak\r\ncut\r\nthink\r\ntwo".encode()
    result = invoke(chat, server.url, "--system-prompt", "be brief", input=lines)
    assert (result.exit_code, result.stdout) == (1, "ONE\nhalf\nTHINK\nTWO\n")
    assert contents(server.bodies[-1]) == ["be brief", "one", "ONE", "think", "THINK", "two"]
    assert result.stderr.splitlines() == [
        r"error: line 3: the server answered 400: the context is full\x1b[2J",
        "error: line 4: the server gave up: a worker died",
        "error: line 5: the stream ended before the answer did; see the server's log",
        *["<think>", "ab", "</think>"],
    ]


def test_complete_sends_its_flags_and_counts_from_usage(server):
    flags = ["-q", "abc", "--max_tokens", "7", "--model-name", "mine", "--stats"]
    keys = {"OPENAI_API_KEY": "secret", "RANKWISE_API_KEY": None}
    result = invoke(complete, server.url, *flags, env=keys)
    assert (result.exit_code, result.stdout) == (0, "ABC\n")
    assert "TTFT: " in result.stderr
    assert "(7 tokens in " in result.stderr
    assert server.bodies[0].items() >= {"model": "mine", "max_tokens": 7}.items()
    assert server.headers[0]["Authorization"] == "Bearer secret"


def test_an_answer_cannot_control_the_terminal(server):
    assert invoke(chat, server.url, "-q", "escape").stdout == "\\x1b]0;x\\x07\\x9b2J\nESCAPE\n"


@given(st.text(st.characters(max_codepoint=0x17F) | st.characters(categories=["Cs"])))
def test_only_tabs_and_newlines_pass_of_the_controls(text):
    shown = printable(text)
    assert all(each in "\t\n" or 32 <= ord(each) < 127 or ord(each) > 159 for each in shown)
    assert printable(shown.encode().decode()) == shown


def test_mistakes_and_absent_servers_are_named(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(RankwiseError, match=r"cannot connect to .* start the server"):
            invoke(chat, f"http://127.0.0.1:{closed.getsockname()[1]}", input="a\nb\n")
    with pytest.raises(RankwiseError, match="did not answer in time"):
        invoke(chat, server.url, "--timeout", "1", input="stall\nb\n")
    with pytest.raises(RankwiseError, match="--url must be like"):
        invoke(chat, server.url.removeprefix("http://"))
    with pytest.raises(RankwiseError, match="not UTF-8"):
        invoke(chat, server.url, input="hi".encode("utf-16"))
    with pytest.raises(RankwiseError, match="--api-key") as error:
        invoke(chat, server.url, "--api-key", "secret\r")
    assert "secret" not in str(error.value)
    for start in ("http://me:secret@", "me:secret@"):
        with pytest.raises(RankwiseError, match=r"127\.0\.0\.1") as error:
            invoke(chat, server.url.replace("http://", start), "--time", "1", input="stall\n")
        assert "secret" not in str(error.value)


@contextlib.contextmanager
def in_terminal(*arguments):
    """Yields the program, and a function that types keys and then awaits some text."""
    ours, theirs = pty.openpty()

    def press(keys, awaited):
        os.write(ours, keys.encode())
        screen = bytearray()

        def has_appeared():
            while select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 4096))
            return awaited.encode() in screen

        eventually(has_appeared, 100)

    with (
        open(ours),
        open(theirs),
        started(
            [RANKWISE, *arguments],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            env=os.environ | {"TERM": "vt100", "INPUTRC": os.devnull},
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        ) as program,
    ):
        yield program, press


def test_a_terminal_has_editing_history_ctrl_c_and_ctrl_d(server):
    with in_terminal("chat", "--url", f"{server.url}/v1") as (program, press):
        press("", "> ")
        press("ne\x01o\r", "ONE\r\n> ")  # Ctrl-A goes to the line's start
        press("stall\r", "so far")
        press("\x03", "> ")
        press("long\r", "is full\\x1b[2J\r\n> ")
        press("\x1b[A\x1b[A\x1b[A\r", "ONE\r\n> ")
        assert contents(server.bodies[-1]) == ["one", "ONE", "stall", "so far", "one"]
        press("/clear\r", "\n> ")
        press("two\r", "TWO\r\n> ")
        assert contents(server.bodies[-1]) == ["two"]
        press("\x04", "\n")
        assert program.wait(30) == 0
