"""A server whose job is suspended, or whose log can't be written."""

import contextlib
import http.client
import itertools
import os
import socket
import time

import openai
import pytest
import requests

from testkit.models import tiny_checkpoint
from testkit.processes import eventually, is_running, started
from testkit.servers import RANKWISE, serving

pytestmark = pytest.mark.heavy
OPTIONS = {"seed": 3, "logprobs": 1, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model():
    return tiny_checkpoint("mistral", max_position_embeddings=100_000)


def suspend(server, seconds):
    processes = server.processes()
    for process in processes:
        process.suspend()
    time.sleep(seconds)
    for process in reversed(processes):
        process.resume()


def refuses_connections(server):
    try:
        server.get("/health")
    except requests.ConnectionError:
        return True


def logprobs(choices):
    return [each for choice in choices for each in choice.logprobs.token_logprobs]


def test_a_suspension_counts_in_no_deadline(model):
    """It is longer than a worker's, a step's and an idle connection's."""
    with serving(model, "-tp", 2, "-pp", 2, "--worker-timeout", 3) as server:
        kept = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
        with (
            contextlib.closing(kept),
            server.complete("Hello", stream=True, max_tokens=90_000, **OPTIONS) as chunks,
        ):
            received = [next(chunks)]
            kept.request("GET", "/health")
            kept.getresponse().read()
            suspend(server, 32)
            time.sleep(1.5)  # for the connections to be looked at
            kept.request("GET", "/health")
            assert kept.getresponse().status == 200
            received += itertools.islice(chunks, int(server.metric("generation_tokens_total")) + 20)
        alone = server.complete("Hello", max_tokens=len(received), **OPTIONS)
        assert logprobs(chunk.choices[0] for chunk in received) == logprobs(alone.choices)
        assert "error" not in server.log


def test_a_suspension_takes_nothing_from_the_drain(model):
    with serving(model, "--shutdown-timeout", 5) as server:
        chunks = server.complete("Hello", stream=True, max_tokens=90_000, **OPTIONS)
        next(chunks)
        server.program.terminate()
        eventually(lambda: refuses_connections(server))
        suspend(server, 7)
        resumed = time.monotonic()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        assert time.monotonic() - resumed > 2
        assert server.program.wait(15) == 0


@contextlib.contextmanager
def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream:
        yield {"stdout": stream, "stderr": stream}


@contextlib.contextmanager
def full_disk():
    with open("/dev/full", "w") as stream:
        yield {"stdout": stream, "stderr": stream}


def closed():
    return contextlib.nullcontext({"preexec_fn": lambda: os.closerange(0, 3)})


@pytest.mark.parametrize("streams", [closed, broken_pipe, full_disk])
def test_a_server_starts_restarts_and_stops_without_its_log(model, streams):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def text():
        assert is_running(program)
        body = {"prompt": "a", "seed": 1, "structured_outputs": {"regex": "[a-z]{9}"}}
        with contextlib.suppress(requests.ConnectionError):
            url = f"http://127.0.0.1:{port}/v1/completions"
            return requests.post(url, json=body, timeout=150).json()["choices"][0]["text"]

    command = [RANKWISE, "serve", str(model), "--port", str(port), "-tp", "2"]
    with streams() as options, started(command, **options) as program:
        first = eventually(text, 150)
        workers = [each for each in program.children(recursive=True) if not each.children()]
        max(workers, key=lambda each: len(each.parents())).kill()
        assert text() == first
        program.terminate()
        assert program.wait(30) == 0
