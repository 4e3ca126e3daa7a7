"""Workers that die or freeze, and servers that are told to stop."""

import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from testkit.models import SMOL, tiny_checkpoint
from testkit.processes import await_end, eventually, is_running, run
from testkit.servers import RANKWISE, rankwise, serving

RAY = ("--distributed-executor-backend", "ray")
JOINED = ("--disable-frontend-multiprocessing",)
heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint("mistral", max_position_embeddings=100_000)


def stream(server, tokens):
    """Its chunks have the logprobs, so equal chunks mean equal bits."""
    options = {"seed": 3, "logprobs": 1, "frequency_penalty": 0.1, "max_tokens": tokens}
    chunks = server.complete("Hello", stream=True, extra_body={"ignore_eos": True}, **options)
    return (chunk.choices for chunk in chunks)


def await_health(server, status, seconds=60):
    eventually(lambda: server.get("/health").status_code == status, seconds)


def lose_worker(server, how, cause, seconds):
    """In mid-stream. The stream must go on as if nothing had happened."""
    expected, workers = list(stream(server, 400)), server.workers()
    chunks = stream(server, 400)
    received = [next(chunks) for _ in range(5)]
    workers[1].send_signal(how)
    server.await_log(rf"error: rank 1 \(pid {workers[1].pid} .*{cause}", seconds)
    await_health(server, 503, seconds=1)
    assert received + list(chunks) == expected
    await_health(server, 200)
    await_end(workers)


@pytest.mark.parametrize(
    "flags", [(), pytest.param(RAY, marks=heavy), pytest.param(JOINED, marks=heavy)]
)
def test_requests_survive_lost_workers_until_too_many_are_lost(model, flags):
    limits = ("--max-restarts", 2, "--worker-timeout", 6)
    with serving(model, "-tp", 2, "-pp", 2, *limits, *flags) as server:
        lose_worker(server, signal.SIGKILL, "killed by signal 9|died", seconds=5)
        lose_worker(server, signal.SIGSTOP, "did not answer for 6 s", seconds=6 + 3)
        assert server.metric("worker_restarts_total") == 2
        chunks, processes = stream(server, 90_000), server.processes()
        next(chunks)
        server.workers()[2].kill()
        with pytest.raises(openai.APIError, match=r"failed 3 times.*rank 2 \(pid"):
            list(chunks)
        assert server.program.wait(15) == 1
        assert re.search(r"error: the workers failed 3 times.*\n$", server.log)
        await_end(processes)


@pytest.mark.parametrize(
    ("how", "message"),
    [(signal.SIGKILL, "was killed"), pytest.param(signal.SIGSTOP, "did not answer", marks=heavy)],
)
def test_a_lost_engine_process_ends_the_requests_and_the_server(model, how, message):
    with serving(model, "--worker-timeout", 6) as server:
        chunks, processes = stream(server, 90_000), server.processes()
        next(chunks)
        engine = server.workers()[0].parent().parent()
        engine.send_signal(how)
        with pytest.raises(
            openai.APIError, match=rf"engine process \(pid {engine.pid}\) {message}"
        ):
            list(chunks)
        assert server.program.wait(20) == 1
        await_end(processes)


@pytest.mark.heavy
def test_sigterm_lets_requests_drain_and_ends_those_that_cannot(model):
    with serving(model, "-pp", 2) as server, ThreadPoolExecutor() as pool:
        processes, short, endless = server.processes(), stream(server, 200), stream(server, 90_000)
        next(short), next(endless)
        outcomes = [pool.submit(list, chunks) for chunks in (short, endless)]
        server.program.terminate()
        await_end(server.workers(), seconds=10)
        assert len(outcomes[0].result()) == 199
        with pytest.raises(openai.APIError, match="shutting down"):
            outcomes[1].result()
        assert server.program.wait(10) == 0
        await_end(processes)


@pytest.mark.parametrize(
    ("moment", "how", "flags"),
    [
        ("Loading weights", signal.SIGKILL, ()),
        ("Serving", signal.SIGKILL, ()),
        pytest.param("Loading weights", signal.SIGTERM, (), marks=heavy),
        pytest.param("Loading weights", signal.SIGINT, (), marks=heavy),
        pytest.param("Serving", signal.SIGINT, (), marks=heavy),
        pytest.param("Loading weights", signal.SIGKILL, RAY, marks=heavy),
        pytest.param("Loading weights", signal.SIGINT, RAY, marks=heavy),
        pytest.param("Serving", signal.SIGKILL, RAY, marks=heavy),
        pytest.param("Serving", signal.SIGKILL, RAY + JOINED, marks=heavy),
    ],
)
def test_a_server_that_is_ended_leaves_nothing(model, moment, how, flags):
    # Making up a real model's weights takes seconds, so the signal does fall within the load.
    loaded = [model] if moment == "Serving" else [SMOL, "--load-format", "dummy"]
    with rankwise("serve", *loaded, "--port", 0, "-tp", 2, *flags) as server:
        server.await_log(moment)
        processes = server.processes()
        assert set(server.workers()) <= set(processes)
        named = shared_memory_files(processes)
        server.program.send_signal(how)
        await_end(processes, seconds=10)
        assert not any(map(os.path.exists, named))
        assert "Traceback" not in server.log
        assert ("Serving" in server.log) == (moment == "Serving")


def shared_memory_files(processes):
    maps = [m.path for p in filter(is_running, processes) for m in p.memory_maps()]
    return [path for path in maps if path.startswith("/dev/shm/")]


def endless_generate(model):
    return rankwise("generate", model, "Hi", "-tp", 2, "--max-tokens", 90_000, "--temperature", 0)


def test_generate_names_a_killed_worker_within_five_seconds(model):
    with endless_generate(model) as command:
        command.program.stdout.read(1)
        processes, victim = command.processes(), command.workers()[1]
        victim.kill()
        start = time.monotonic()
        command.await_log(rf"error: rank 1 \(pid {victim.pid} .* was killed by signal 9")
        assert time.monotonic() - start < 5
        assert command.program.wait(10) == 1
        await_end(processes)
        assert "Traceback" not in command.log


def test_ctrl_c_ends_generate_and_its_workers(model):
    with endless_generate(model) as command:
        command.program.stdout.read(1)
        processes = command.processes()
        os.killpg(command.program.pid, signal.SIGINT)
        assert command.program.wait(10) == 130
        await_end(processes)
        assert "Traceback" not in command.log


def assert_one_line(arguments, message):
    result = run([RANKWISE, *map(str, arguments)])
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(rf"error: .*{message}.*\n", result.stderr), result.stderr


@pytest.mark.heavy
def test_mistakes_get_one_clear_line(model, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    assert_one_line(["generate", tmp_path / "missing", "Hi"], "is not a folder")
    assert_one_line(["generate", tmp_path, "Hi"], "BertModel, which is not supported")
    assert_one_line(["serve", model, "--port", 0, "-pp", 5], "5 stages needs as many layers")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert_one_line(["serve", model, "--port", busy.getsockname()[1]], "is in use")


def test_an_unsupported_flag_is_named(model):
    result = run([RANKWISE, "serve", str(model), "--kv-cache-dtype", "fp8"])
    assert (result.returncode, "--kv-cache-dtype" in result.stderr) == (2, True)
