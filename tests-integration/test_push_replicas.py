"""Pushing weights into replicas. The reference is a fresh engine on the same weights."""

import collections
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import pytest

from rankwise import comm
from rankwise.comm.runtime.platform.network import Place
from rankwise.serve import LLM, LoRARequest, SamplingParams
from testkit.adapters import tiny_adapter, tiny_peft_model
from testkit.models import random_tokens, tiny_checkpoint
from testkit.processes import eventually
from testkit.pushes import (
    KEY,
    join_ranks,
    other_weights,
    paused_push,
    push,
    push_and_signal,
    push_as,
    saved,
)
from testkit.servers import serving

pytestmark = pytest.mark.heavy

PROMPTS = [random_tokens(70, seed) for seed in range(4)]  # enough to reach both replicas
SHORT, LONG = 12, 400
OPTIONS = {"seed": 1, "logprobs": 1, "temperature": 1, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def folder():
    return tiny_checkpoint("qwen2")


@pytest.fixture(scope="module")
def server(folder):
    flags = "--weights-key", KEY, "--enable-lora", "--max-restarts", 99, "--worker-timeout", 10
    with serving(folder, "-dp", 2, "-tp", 2, "--dtype", "float16", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def models(folder):
    return [other_weights(folder, seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def truths(folder, models, tmp_path_factory):
    """By model and by the name that a request gives, each prompt's logprobs."""
    params = SamplingParams(max_tokens=LONG, seed=1, logprobs=0, temperature=1, ignore_eos=True)
    adapters, found = {None: None, "policy": LoRARequest("", 1, tiny_adapter(folder, 1))}, {}
    for index, weights in enumerate(models):
        checkpoint = saved(weights, folder, tmp_path_factory.mktemp("reference"))
        with LLM(checkpoint, dtype="float16", enable_lora=True) as llm:
            for name, adapter in adapters.items():
                results = llm.generate(PROMPTS, params, lora_request=adapter, use_tqdm=False)
                found[index, name] = [logprobs_of(each.outputs[0]) for each in results]
    return found


def logprobs_of(output):
    return [x[token].logprob for token, x in zip(output.token_ids, output.logprobs, strict=True)]


def short(truth):
    return [each[:SHORT] for each in truth]


def ask(server, **options):
    answer = server.complete(PROMPTS, max_tokens=SHORT, **OPTIONS, **options)
    return answer.system_fingerprint, [choice.logprobs.token_logprobs for choice in answer.choices]


def ask_both(server, **options):
    """Again if need be, since a replica that is still loading the version gets no request."""

    def generated():
        return [server.metric("generation_tokens_total", engine=index) for index in range(2)]

    def have_both_answered():
        answers.append(ask(server, **options))
        return all(x > y for x, y in zip(generated(), before, strict=True))

    before, answers = generated(), []
    eventually(have_both_answered, 100)
    assert all(each == answers[0] for each in answers)
    return answers[0]


@pytest.mark.parametrize(("strategy", "index"), [("ddp", 0), ("fsdp", 1)])
def test_trainers_send_once_for_all_replicas(server, models, truths, tmp_path, strategy, index):
    with comm.WorkerGroup(2, launcher="mp") as trainers:
        join_ranks(trainers, tmp_path)
        (version, one), (_, other) = trainers.execute(push_as, strategy, models[index], server.url)
        assert ask_both(server) == (version, short(truths[index, None]))
        model_bytes = 2 * sum(each.numel() for each in models[index].values())
        assert 1 <= (one + other).total() / model_bytes < 1.1

        survivor, _ = trainers.execute_async(
            push_and_signal, models[1 - index], server.url, signal.SIGKILL, 1
        )
        with pytest.raises(comm.RankwiseError, match="training rank 1 died"):
            survivor.result(100)
    assert ask_both(server) == (version, short(truths[index, None]))


def test_a_replacement_has_the_weights_and_the_adapters(server, folder, models, truths):
    elsewhere = msgspec.structs.replace(Place.here(), host="another container")
    with mock.patch.object(Place, "here", return_value=elsewhere):  # so that it takes sockets
        version = push(server, models[0])
    adapted = push(server, tiny_peft_model(folder, seed=1), adapter="policy")
    assert adapted.startswith(f"{version}+adapter-")
    for replica in range(2):  # so that in the end neither was there for the pushes
        server.engine(replica).kill()
        server.await_replicas(1)
        assert ask_both(server, model="policy") == (adapted, short(truths[0, "policy"]))
    assert ask_both(server) == (version, short(truths[0, None]))


def frozen_stream(server):
    """A stream that has begun, and the replica's worker that is stopped so that it can't end."""
    stream = server.complete(PROMPTS[0], max_tokens=LONG, stream=True, n=8, **OPTIONS)
    chunks = [next(stream)]
    worker = server.workers(replica=0)[0]
    worker.suspend()
    assert server.metric("num_requests_running", engine=0)
    return stream, chunks, worker


@pytest.mark.parametrize("fault", ["worker", "engine", "freeze"])
def test_a_stream_that_moves_during_a_push_ends_on_its_own_version(server, models, truths, fault):
    old = push(server, models[0])
    ask_both(server)
    with paused_push(server, models[1]) as pushing:
        stream, chunks, worker = frozen_stream(server)
        if fault != "freeze":
            (worker if fault == "worker" else server.engine(0)).kill()
    chunks += stream
    assert {chunk.system_fingerprint for chunk in chunks} == {old}
    first = [x.choices[0].logprobs.token_logprobs for x in chunks if x.choices[0].index == 0]
    assert [each for some in first for each in some] == truths[0, None][0]
    assert pushing.result() != old
    assert ask_both(server) == (pushing.result(), short(truths[1, None]))


def test_a_push_that_outwaits_its_timeout_lets_the_held_requests_go(server, models, truths):
    old = push(server, models[0])
    ask_both(server)
    prompts = [PROMPTS[0]] * 16
    with (
        server.complete(prompts, max_tokens=LONG, stream=True, n=64, **OPTIONS),
        ThreadPoolExecutor(1) as pool,
    ):
        eventually(lambda: server.metric("num_requests_running"))
        pushing = pool.submit(push, server, models[1], timeout=3)
        with pytest.raises(comm.CollectiveTimeoutError, match="earlier requests still ran"):
            pushing.result()
    assert ask_both(server) == (old, short(truths[0, None]))


def test_no_request_mixes_versions_under_pushes_and_kills(server, models, truths):
    pushed, seen = {push(server, models[0]): 0}, collections.defaultdict(list)
    stop = threading.Event()

    def client():
        while not stop.is_set():
            version, logprobs = ask(server)
            seen[version].append(logprobs)

    def trainer(index):
        while not stop.is_set():
            pushed[push(server, models[index])] = index

    with ThreadPoolExecutor(4) as pool:
        runs = [
            *(pool.submit(client) for _ in range(2)),
            *(pool.submit(trainer, x) for x in (0, 1)),
        ]
        try:
            for replica, role in [(0, "worker"), (1, "engine"), (0, "engine"), (1, "worker")]:
                versions = len(seen)
                (server.engine(replica) if role == "engine" else server.workers(replica)[1]).kill()
                server.await_replicas(1)
                server.await_replicas(2)
                eventually(lambda: len(seen) > versions + 3, 100)  # noqa: B023
        finally:
            stop.set()
    for each in runs:
        each.result()
    for version, answers in seen.items():
        assert all(answer == short(truths[pushed[version], None]) for answer in answers)
