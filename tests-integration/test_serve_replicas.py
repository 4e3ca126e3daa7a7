"""Several engines behind one address: routing, and streams that go on when a replica is lost."""

import contextlib
import json
import os
import shutil
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from rankwise.comm import RankwiseError, SetupError
from rankwise.serve import LLM, LoRARequest, SamplingParams
from testkit.adapters import tiny_adapter
from testkit.breaking import sitecustomize as planted
from testkit.clusters import ray_cluster
from testkit.models import random_tokens, reference_continuation, tiny_checkpoint
from testkit.processes import await_end, eventually, python, run
from testkit.servers import RANKWISE, breakable, rankwise, serving
from testkit.speculation import answers, varied_params

heavy = pytest.mark.heavy
RESTART = "Restarting the workers"
ENDLESS = [
    {"n": 3, "frequency_penalty": 0.1, "extra_body": {"ignore_eos": True}},
    {"extra_body": {"structured_outputs": {"regex": "(abc|acb|aab){30000}"}}},
]


def long_model():
    return tiny_checkpoint("mistral", max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def server():
    flags = "-dp", 2, "--enable-lora", "--max-restarts", 9, "--spec-method", "ngram"
    with breakable(*flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        yield server


def by_replica(server, name):
    return [server.metric(name, engine=index) for index in range(2)]


def read(stream, tokens, counts):
    """Adds the stream's tokens and logprobs to `tokens`, until each choice has its count."""
    while any(len(tokens[index]) < count for index, count in enumerate(counts)):
        (choice,) = next(stream).choices
        tokens[choice.index] += zip(
            choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True
        )


@contextlib.contextmanager
def open_streams(server, requests=ENDLESS, then=int):
    """They are open throughout, and must get the bits that they get undisturbed, after `then`."""
    common, before = {"seed": 3, "logprobs": 1}, server.metric("generation_tokens_total")
    with contextlib.ExitStack() as stack:
        streams = []
        for options in requests:
            stream = server.complete("Hello", stream=True, max_tokens=90_000, **common, **options)
            streams.append((stack.enter_context(stream), defaultdict(list), options.get("n", 1)))
        for stream, tokens, n in streams:
            read(stream, tokens, [1] * n)
        yield
        # No choice is further along than all of them together.
        count = int(server.metric("generation_tokens_total") - before) + 20
        for stream, tokens, n in streams:
            read(stream, tokens, [count] * n)
    then()
    for options, (_, tokens, _) in zip(requests, streams, strict=True):
        for choice in server.complete("Hello", max_tokens=count, **common, **options).choices:
            expected = zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True)
            assert tokens[choice.index][:count] == list(expected)


def test_a_system_prompt_stays_with_one_replica_and_both_get_some(server):
    hits, taken = (
        by_replica(server, "prefix_cache_hits_total"),
        by_replica(server, "prompt_tokens_total"),
    )
    prompts = [random_tokens(96, s) + random_tokens(8, 10 + i) for i in range(3) for s in range(8)]
    for prompt in prompts[:8] + prompts[:7:-1]:
        server.complete(prompt, max_tokens=1)
    for replica in range(2):
        assert server.metric("prompt_tokens_total", engine=replica) == taken[replica] + 12 * 104
        assert server.metric("prefix_cache_hits_total", engine=replica) == hits[replica] + 8 * 96


def test_choices_are_spread_and_a_client_that_hangs_up_frees_every_replica(server):
    with server.complete("Hi", stream=True, max_tokens=90_000, **ENDLESS[0] | {"n": 4}):
        eventually(lambda: by_replica(server, "num_requests_running") == [2, 2])
    eventually(server.is_idle)


def test_the_metrics_of_speculation_add_up(server):
    server.complete("ab" * 20, max_tokens=40, n=2, logit_bias={"97": 100})
    for replica in range(2):
        drafts, drafted, accepted, by_position = (
            server.metric(f"spec_decode_num_{name}_total", engine=replica)
            for name in ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
        )
        first = server.metric(
            "spec_decode_num_accepted_tokens_per_pos_total", engine=replica, position=0
        )
        assert 0 < first <= drafts <= drafted
        assert first <= by_position == accepted <= drafted


def load_adapter(server, name, seed):
    path = str(tiny_adapter(long_model(), seed))
    server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}).raise_for_status()


@pytest.mark.parametrize("victim", [pytest.param("worker", marks=heavy), "engine"])
def test_streams_go_on_with_the_same_bits_while_their_replica_is_replaced(server, victim):
    load_adapter(server, kept := f"kept-{victim}", 1)
    load_adapter(server, gone := f"gone-{victim}", 2)
    on_adapter = {"model": gone, "n": 2, "extra_body": {"ignore_eos": True}}
    moved, restarts = server.metric("moved_requests_total"), server.metric("worker_restarts_total")
    with open_streams(server, [*ENDLESS, on_adapter], lambda: load_adapter(server, gone, 2)):
        server.post("/v1/unload_lora_adapter", {"lora_name": gone}).raise_for_status()
        assert by_replica(server, "num_requests_running") == [3, 3]
        (server.workers(1)[0] if victim == "worker" else server.engine(1)).kill()
        eventually(lambda: server.metric("moved_requests_total", engine=1) == moved + 3)
        assert server.get("/health").status_code == 200
    server.await_replicas(2)
    assert server.metric("worker_restarts_total") == restarts + 1
    # The new one has been told of the adapters and the vocabulary.
    before = by_replica(server, "generation_tokens_total")
    options = {"model": kept, "n": 2, "temperature": 0, "logprobs": 1, "max_tokens": 9}
    first, second = server.complete("Hi", **options, **ENDLESS[1]).choices
    assert first.logprobs == second.logprobs
    assert by_replica(server, "generation_tokens_total") == [each + 9 for each in before]
    eventually(server.is_idle)


def assert_fails(server, seed):
    with pytest.raises(openai.InternalServerError, match="can't be computed, though others can"):
        server.complete("a", seed=seed, timeout=300)


@heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("seed", "struck"), [("DEATH", 1), ("KILL", 2), ("ENGINE_DEATH", 2)])
def test_a_request_that_kills_replicas_fails_alone_and_costs_no_restart(seed, struck):
    with breakable("-dp", 2, "--max-restarts", 1) as server:
        with open_streams(server, ENDLESS[1:]):
            assert_fails(server, getattr(planted, seed))
        server.await_replicas(2)
        assert sum(map(bool, by_replica(server, "worker_restarts_total"))) == struck
        eventually(server.is_idle, 150)
        restarts = by_replica(server, "worker_restarts_total")
        for _ in range(3):
            assert_fails(server, getattr(planted, seed))
        assert by_replica(server, "worker_restarts_total") == restarts
        for replica in range(2):
            (
                server.engine(replica) if seed == "ENGINE_DEATH" else server.workers(replica)[0]
            ).kill()
        eventually(lambda: server.metric("worker_restarts_total") == sum(restarts) + 2)
        assert server.complete("a", timeout=150).choices
        server.await_replicas(2)


@heavy
@pytest.mark.timeout(400)
def test_only_the_culprit_is_remembered_and_none_waits_for_a_replica_that_cannot_start(
    tmp_path, monkeypatch
):
    def generate(*seeds):
        params = [SamplingParams(seed=seed, max_tokens=2) for seed in seeds]
        return llm.generate(["a"] * len(seeds), params, use_tqdm=False)

    monkeypatch.setenv("PYTHONPATH", os.path.dirname(planted.__file__), prepend=os.pathsep)
    model = shutil.copytree(long_model(), tmp_path / "model")
    with LLM(model, data_parallel_size=3, max_restarts=1) as llm:
        with pytest.raises(RankwiseError, match="planted"):
            generate(planted.STEP, *range(8))
        assert len(generate(*range(8))) == 8

        (model / "model.safetensors").unlink()
        with pytest.raises(RankwiseError, match="can't be computed"):
            generate(planted.ENGINE_DEATH)
        engines = llm._service.engine_client
        eventually(lambda: engines.failure, 150)
        eventually(lambda: all(replica._replacement.done() for replica in engines.replicas))


@heavy
@pytest.mark.timeout(400)
def test_no_request_is_blamed_when_all_engines_die_at_once():
    with serving(long_model(), "-dp", 3) as server, open_streams(server):
        engines = [server.engine(replica) for replica in range(3)]
        for engine in engines:
            engine.suspend()
        for count, engine in enumerate(engines):
            engine.kill()
            server.await_replicas(2 - count)
        assert server.get("/health").status_code == 503


@heavy
@pytest.mark.timeout(400)
def test_frozen_replicas_are_left_and_the_server_ends_with_the_last_restart():
    with breakable("-dp", 2, "--max-restarts", 1, "--worker-timeout", 5) as server:
        for replica, victim in enumerate([server.workers(0)[0], server.engine(1)]):
            with open_streams(server):
                victim.suspend()
                eventually(lambda i=replica: server.metric("moved_requests_total", engine=i))
            server.await_replicas(2)
            await_end([victim])
        processes = server.processes()
        server.workers(0)[0].kill()
        server.await_log("It has no restart left")
        assert server.get("/health").status_code == 200
        with server.complete("a", stream=True, max_tokens=90_000, **ENDLESS[0]) as stream:
            next(stream)
            server.engine(1).kill()
            with pytest.raises(openai.APIError, match="no replica is left; the last was 1"):
                list(stream)
        assert server.program.wait(30) == 1
        await_end(processes)


@heavy
@pytest.mark.parametrize("moment", ["holds", "Replacing replica 0"])
def test_ctrl_c_leaves_no_process(moment):
    with rankwise("serve", long_model(), "--port", 0, "-dp", 2) as server:
        if moment != "holds":
            server.await_log("Serving")
            server.engine(0).kill()
        server.await_log(moment)
        processes = server.processes()
        server.program.send_signal(signal.SIGINT)
        server.program.wait(30)
        await_end(processes)
        assert "Traceback" not in server.log, server.log


def kill_once_busy(llm, kill):
    """While replica 1 has a choice that is under way."""
    replica = llm._service.engine_client.replicas[1]
    eventually(lambda: any(choice.output for choice in list(replica.choices.values())), 150)
    kill(replica)


@heavy
@pytest.mark.timeout(400)
def test_llm_gives_one_engines_bits_from_replicas_of_another_layout_though_one_dies():
    model, params = tiny_checkpoint("llama"), varied_params(length=150) * 3
    adapter = {"lora_request": LoRARequest("a", 1, str(tiny_adapter(model)))}
    with LLM(model, enable_lora=True) as llm:
        expected = answers(llm, params, **adapter)
    before = set(psutil.Process().children(recursive=True))
    with (
        LLM(model, enable_lora=True, data_parallel_size=2, pipeline_parallel_size=2) as llm,
        ThreadPoolExecutor() as pool,
    ):
        processes = set(psutil.Process().children(recursive=True)) - before
        replicas = llm._service.engine_client.replicas
        killed = pool.submit(kill_once_busy, llm, lambda x: os.kill(x.engine_pid, signal.SIGKILL))
        assert answers(llm, params, **adapter) == expected
        killed.result()
        assert (replicas[1].state, replicas[1].moved_choices > 0) == ("given up", True)
    await_end(processes)
    with pytest.raises(RankwiseError, match="shut down"):
        llm.generate("a")


@heavy
def test_replicas_share_out_embeddings_and_give_one_engines_bits():
    prompts, found = [random_tokens(length) for length in range(5, 25)], []
    for count in (1, 2):
        with LLM(tiny_checkpoint("llama"), runner="pooling", data_parallel_size=count) as llm:
            found.append([each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False)])
            assert all(each.step_tokens for each in llm._service.engine_client.stats_by_replica)
    assert found[0] == found[1]


@heavy
def test_a_program_that_never_shuts_its_llm_down_exits_quietly():
    program = f"""
        import psutil
        from rankwise.serve import LLM
        llm = LLM({str(long_model())!r}, data_parallel_size=2, max_restarts=1)
        print(*(each.pid for each in psutil.Process().children(recursive=True)))
    """
    done = run(python(program))
    assert (done.returncode, "error" in done.stderr.lower()) == (0, False), done.stderr
    await_end(list(map(int, done.stdout.split())))


def test_more_replicas_than_memory_holds_are_refused_before_any_starts():
    with pytest.raises(SetupError, match=r"is 1000000, but .* at most \d+ replicas"):
        LLM(long_model(), data_parallel_size=10**6)


@heavy
def test_run_batch_uses_replicas(tmp_path):
    model, prompts = tiny_checkpoint("llama"), [random_tokens(9, seed) for seed in range(6)]
    body = {"model": str(model), "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    common = {"method": "POST", "url": "/v1/completions"}
    lines = [
        common | {"custom_id": str(i), "body": body | {"prompt": x, "return_token_ids": True}}
        for i, x in enumerate(prompts)
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    done = run([RANKWISE, "run-batch", *files, "--model", model, "-dp", "2"])
    assert (done.returncode, "Replica 1 serves" in done.stderr) == (0, True), done.stderr
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    found = [each["response"]["body"]["choices"][0]["token_ids"] for each in results]
    assert found == [reference_continuation(model, prompt, 5) for prompt in prompts]


def node_of(worker):
    """The pid of its raylet."""
    return next(each.pid for each in worker.parents() if each.name() == "raylet")


@heavy
@pytest.mark.timeout(600)
def test_replicas_get_a_node_each_and_that_of_a_lost_node_gets_the_spare_one():
    with ray_cluster({"num_cpus": 0}, *[{"num_cpus": 1}] * 3) as cluster:
        nodes = {node.all_processes["raylet"][0].process.pid: node for node in cluster.worker_nodes}
        environment = os.environ | {"RAY_ADDRESS": cluster.address}
        with serving(long_model(), "-dp", 2, env=environment) as server:
            homes = list(map(node_of, server.workers()))
            assert len(nodes.keys() & homes) == 2
            with open_streams(server):
                cluster.remove_node(nodes[homes[0]])
                eventually(lambda: server.metric("moved_requests_total", engine=0))
                assert server.get("/health").status_code == 200
            server.await_replicas(2)
            assert list(map(node_of, server.workers())) == [*(nodes.keys() - homes), homes[1]]


@heavy
@pytest.mark.timeout(400)
def test_llm_places_replicas_on_the_cluster_that_its_process_has_joined():
    model, prompts = tiny_checkpoint("llama"), [random_tokens(9, seed) for seed in range(4)]
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    expected = [reference_continuation(model, prompt, 8) for prompt in prompts]
    with (
        ray_cluster({"num_cpus": 1}, {"num_cpus": 1}),
        LLM(model, data_parallel_size=2, max_restarts=1) as llm,
    ):
        engines = llm._service.engine_client
        workers = [each._current.engine.executor.group.workers[0] for each in engines.replicas]
        assert len({worker.place.node_id for worker in workers}) == 2
        os.kill(workers[0].metadata.pid, signal.SIGKILL)
        for _ in range(2):
            assert [x.outputs[0].token_ids for x in llm.generate(prompts, greedy)] == expected
            eventually(lambda: engines.serving() == [0, 1], 150)
        assert engines.stats.restarts == 1
        pids = [x._current.engine.executor.group.workers[0].metadata.pid for x in engines.replicas]
    await_end(pids)
