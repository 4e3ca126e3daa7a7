"""One greedy client, and the others whom the server must go on serving."""

import contextlib
import itertools
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from testkit.models import tiny_checkpoint
from testkit.processes import command_line, eventually, python
from testkit.servers import serving

pytestmark = pytest.mark.heavy
COMPLETIONS = "/v1/completions"
CONTEXT, MAX_QUEUED, DESCRIPTORS = 32768, 128, 512


@pytest.fixture(scope="module")
def server():
    model = tiny_checkpoint("mistral", max_position_embeddings=CONTEXT)
    limit = ["prlimit", f"--nofile={DESCRIPTORS}:{DESCRIPTORS}"]
    with serving(model, "--max-queued-seqs", MAX_QUEUED, prefix=limit) as server:
        yield server


def connect(server, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", urlsplit(server.url).port))
    client.sendall(data)
    return client


def request(body, length=None):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode()


def with_schema(server, schema):
    body = {"prompt": "a", "max_tokens": 1, "structured_outputs": {"json": schema}}
    return server.post(COMPLETIONS, body)


@pytest.mark.parametrize("said", [b"", b"GET /health HTTP/1.1\r\nHo", request("{", 99)])
def test_more_connections_than_descriptors_keep_no_one_out(server, said):
    assert server.program.rlimit(resource.RLIMIT_NOFILE) == (DESCRIPTORS, DESCRIPTORS)
    with contextlib.ExitStack() as clients:
        for _ in range(1100):
            clients.enter_context(connect(server, said))
        assert server.get("/health").status_code == 200
        assert with_schema(server, {"const": len(said)}).status_code == 200


def test_an_unread_stream_gives_its_seats_back_as_it_is_computed(server):
    body = {"prompt": "a", "n": MAX_QUEUED, "max_tokens": 200, "ignore_eos": True, "logprobs": 20}
    with connect(server, request(json.dumps(body | {"stream": True}))) as client:
        client.recv(1)
        eventually(lambda: server.post(COMPLETIONS, {"prompt": "a", "n": MAX_QUEUED}).ok, 150)
        with client.makefile("rb") as stream:
            events = itertools.takewhile(lambda line: b"[DONE]" not in line, stream)
            assert sum(line.startswith(b"data: {") for line in events) == MAX_QUEUED * 200


def test_slow_schemas_hold_up_neither_plain_requests_nor_ordinary_schemas(server):
    def slow(number):
        form = {"regex": "a?" * (100_000 + number)}
        return server.post(COMPLETIONS, {"prompt": "a", "structured_outputs": form})

    def grammar_checks():
        with contextlib.suppress(psutil.Error):
            return [x for x in server.program.children() if command_line(x)[-1:] == ["2.0"]]

    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(slow, number) for number in range(4)]
        eventually(grammar_checks)
        assert server.complete("a", n=MAX_QUEUED, max_tokens=1).choices
        assert with_schema(server, {"type": "boolean"}).ok
        assert not all(answer.done() for answer in answers)
    assert {answer.result().status_code for answer in answers} == {400}


def test_choices_share_their_prompt(server):
    prompt = [257 + index % 40 for index in range(CONTEXT - 2)]  # numbers that Python can't share
    engine = server.workers()[0].parent().parent()
    before = engine.memory_info().rss
    with server.complete(prompt, n=MAX_QUEUED, max_tokens=1, stream=True):
        eventually(lambda: server.metric("num_requests_waiting") > MAX_QUEUED / 2)
        assert engine.memory_info().rss - before < 8 * MAX_QUEUED * CONTEXT
    eventually(server.is_idle)


def test_a_long_answer_with_logprobs_equals_its_stream(server):
    options = {"echo": True, "logprobs": 20, "max_tokens": 20, "n": 4, "seed": 1}
    body = {"prompt": [index % 128 for index in range(700)], **options}
    whole = server.post(COMPLETIONS, body).json()["choices"]
    events = server.post(COMPLETIONS, body | {"stream": True}).text.split("data: ")[1:-1]
    pieces = [json.loads(event)["choices"][0] for event in events]
    for choice in whole:
        own = [piece["logprobs"] for piece in pieces if piece["index"] == choice["index"]]
        assert choice["logprobs"] == {name: [x for p in own for x in p[name]] for name in own[0]}
        assert len(choice["logprobs"]["top_logprobs"]) > 700


def test_a_stop_string_cuts_among_the_tokens_of_one_step(server):
    """Over two letters the model repeats itself, and so most of its tokens are guessed."""
    options = {"max_tokens": 120, "seed": 1, "temperature": 0.3, "logit_bias": {97: 12, 98: 12}}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    text = server.complete("abba" * 9, **options).choices[0].text
    accepted = server.metric("spec_decode_num_accepted_tokens_total")
    for stop in (text[start : start + 12] for start in range(0, 100, 7)):
        *chunks, last = server.complete("abba" * 9, stop=stop, **options, **streaming)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
        assert last.usage.completion_tokens == text.index(stop) + len(stop)
    assert server.metric("spec_decode_num_accepted_tokens_total") > accepted


def test_a_long_conversation_is_still_taken(server):
    message = {"role": "user", "content": "", "name": None, "refusal": None, "tool_calls": []}
    answer = server.post("/tokenize", {"messages": [message] * 20_000})
    assert answer.json()["count"] == len("user: \n") * 20_000 - 1


def test_what_an_answer_keeps_in_memory_is_bounded():
    lowered = python("""
        import runpy, sys
        from rankwise.serve._api import response
        from rankwise.serve._api.openai import choices

        response.MAX_UNREAD = choices.MAX_LOGPROB_BYTES = 100_000
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    """)
    model = tiny_checkpoint("mistral", max_position_embeddings=CONTEXT)
    body = {"prompt": "a", "n": 32, "max_tokens": 30_000, "ignore_eos": True, "logprobs": 20}
    with serving(model, prefix=lowered) as server:
        error = server.post(COMPLETIONS, body).json()["error"]
        assert (error["code"], error["param"]) == (400, "logprobs")
        eventually(server.is_idle)
        with connect(server, request(json.dumps(body | {"stream": True}))) as client:
            eventually(lambda: not server.is_idle())
            eventually(server.is_idle, 150)
            with client.makefile("rb") as stream:
                lines = itertools.takewhile(lambda line: b"[DONE]" not in line, stream)
                assert b"behind the stream" in [x for x in lines if b"data: " in x][-1]
