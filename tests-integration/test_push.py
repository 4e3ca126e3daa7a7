"""Pushing weights into a running server."""

import collections
import contextlib
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import openai
import psutil
import pytest
import requests
import torch

from rankwise import comm
from rankwise.comm.runtime.platform.network import Place
from testkit.adapters import tiny_adapter, tiny_peft_model
from testkit.clusters import ray_cluster
from testkit.models import FAMILIES, random_tokens, tiny_checkpoint
from testkit.processes import eventually, listening_addresses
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

PROMPT = random_tokens(70)  # two blocks of it go to the prefix cache
LONG = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
COMMON = ("--dtype", "float16", "--trust-remote-code")
JOINED = "--disable-frontend-multiprocessing"


@pytest.fixture(scope="module")
def folder():
    return tiny_checkpoint("qwen2")  # its embeddings are tied


@pytest.fixture(scope="module")
def server(folder):
    flags = ("-tp", 2, "-pp", 2, "--weights-key", KEY, "--enable-lora", *COMMON)
    with serving(
        folder, *flags, "--lora-modules", f"saved={tiny_adapter(folder, 1)}", api_key="api key"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    with comm.WorkerGroup(2, launcher="mp") as group:
        join_ranks(group, tmp_path_factory.mktemp("trainers"))
        yield group


def ask(server, **options):
    """The version that answered, and each choice's logprobs."""
    answer = server.complete(PROMPT, **{"max_tokens": 4, "logprobs": 3, "seed": 1} | options)
    return answer.system_fingerprint, [choice.logprobs.model_dump() for choice in answer.choices]


def test_a_push_equals_a_fresh_server(server, trainers, folder, tmp_path):
    weights, (first, before) = other_weights(folder, seed=1), ask(server)
    (version, _), (same, _) = trainers.execute(push_as, "fsdp", weights, f"{server.url}/v1/")
    hits = server.metric("prefix_cache_hits_total")
    with serving(saved(weights, folder, tmp_path), *COMMON, JOINED) as fresh:
        no_version, expected = ask(fresh)
        with pytest.raises(ValueError, match="start the server with --weights-key"):
            push(fresh, weights)
    assert ask(server) == (version, expected)
    assert (same, no_version) == (version, None)
    assert version != first
    assert expected != before
    assert server.metric("prefix_cache_hits_total") == hits
    assert ask(server) == (version, expected)
    assert server.metric("prefix_cache_hits_total") == hits + 64


@pytest.mark.heavy
def test_a_push_to_a_quantising_server_equals_a_fresh_one(folder, tmp_path):
    weights, flags = other_weights(folder, seed=1), ("-q", "q8_0", "--device", "cpu", *COMMON)
    with serving(saved(weights, folder, tmp_path), *flags) as fresh:
        _, expected = ask(fresh)
    with serving(folder, "-tp", 2, "--weights-key", KEY, *flags) as server:
        assert "weights q8_0" in server.log
        assert ask(server)[1] != expected
        assert (push(server, weights), expected) == ask(server)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_serving_rank_receives_only_its_slice(server, trainers, folder, strategy):
    weights = other_weights(folder, seed=2)
    (version, one), (_, other) = trainers.execute(push_as, strategy, weights, server.url)

    def layer(heads, kv_heads, mlp):  # 90 wide, with heads of 10 and two norms
        return (heads + 2 * kv_heads) * 10 * (90 + 1) + 90 * heads * 10 + 3 * mlp * 90 + 2 * 90

    first, second = 2 * layer(5, 2, 128) + 160 * 90, 2 * layer(4, 2, 172) + 141 * 90
    numbers = [first, second, first + 90, second + 90]
    assert one + other == {rank: 2 * count for rank, count in enumerate(numbers)}
    assert 0.4 < one.total() / (one + other).total() < 0.6
    answered, logprobs = ask(server)
    assert answered == version
    assert (push(server, weights), logprobs) == ask(server)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str
)
def test_any_float_dtype(server, folder, dtype):
    weights = other_weights(folder, seed=3, dtype=dtype)
    push(server, {name: weight.to(torch.float16) for name, weight in weights.items()})
    _, expected = ask(server)
    push(server, {name: torch.full(weight.shape, torch.nan) for name, weight in weights.items()})
    with pytest.raises(openai.InternalServerError, match="not finite"):
        ask(server)
    assert (push(server, weights), expected) == ask(server)


def test_every_kind_of_response_names_the_version(server, folder):
    version = push(server, other_weights(folder, seed=4))
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    responses = [
        server.chat("hi", max_tokens=2),
        server.complete("hi", max_tokens=0, echo=True),
        *server.chat("hi", max_tokens=2, **streamed),
        *server.complete(["a", "b"], max_tokens=2, **streamed),
    ]
    assert {response.system_fingerprint for response in responses} == {version}


def test_no_request_mixes_versions_under_concurrent_pushes(server, folder):
    options = {"n": 3, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
    models = [other_weights(folder, seed) for seed in (5, 6)]
    truths, seen, stop = [], collections.defaultdict(list), threading.Event()
    for model in models:
        latest = push(server, model)
        truths.append(ask(server, **options)[1])
    pushed = {latest: 1}

    def client():
        while not stop.is_set():
            version, logprobs = ask(server, **options)
            seen[version].append(logprobs)

    def trainer(index):
        for _ in range(3):
            count = sum(map(len, list(seen.values())))
            pushed[push(server, models[index])] = index
            eventually(lambda: sum(map(len, list(seen.values()))) > count + 3, 100)  # noqa: B023

    with ThreadPoolExecutor(5) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            list(pool.map(trainer, (0, 1)))
        finally:
            stop.set()
    for each in clients:
        each.result()
    assert len(pushed) == 7
    assert len(seen) > 1
    for version, answers in seen.items():
        assert all(answer == truths[pushed[version]] for answer in answers)


def test_an_open_stream_ends_on_its_own_version(server, folder):
    old = push(server, other_weights(folder, seed=7))
    expected = server.complete(PROMPT, seed=1, **LONG).choices[0].text
    with paused_push(server, other_weights(folder, seed=8)) as pushing:
        stream = server.complete(PROMPT, seed=1, stream=True, **LONG)
        chunks = [next(stream)]
    chunks += stream
    assert {chunk.system_fingerprint for chunk in chunks} == {old}
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert ask(server)[0] == pushing.result() != old


def test_nothing_listens_beyond_loopback(server, folder):
    elsewhere = msgspec.structs.replace(Place.here(), host="another container")
    with (
        mock.patch.object(Place, "here", return_value=elsewhere),  # so that it takes sockets
        paused_push(server, other_weights(folder, seed=9)) as pushing,
    ):
        pids = [process.pid for process in server.processes()]
        assert listening_addresses([*pids, os.getpid()]) == {"127.0.0.1"}
    assert ask(server)[0] == pushing.result()


UP = "model.layers.2.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != UP}, f"lacks the weight {UP}"),
        (lambda w: w | {UP: w[UP].T}, rf"{UP} as \(90, 300\) of float32, not \(300, 90\)"),
        (lambda w: w | {UP: w[UP].long()}, "of int64, not .* of floats"),
        (lambda w: w | {"value_head.weight": w[UP]}, "value_head.weight, which the model has no"),
    ],
)
def test_a_model_that_does_not_fit_changes_nothing(server, folder, edit, message):
    before = ask(server)
    with pytest.raises(ValueError, match=message):
        push(server, edit(other_weights(folder, seed=10)))
    assert ask(server) == before


def test_a_tied_model_takes_a_head_only_if_it_is_the_embedding(server, folder):
    weights = other_weights(folder, seed=11)
    embedding = weights["model.embed_tokens.weight"]
    version = push(server, weights | {"lm_head.weight": embedding.clone()})
    before = ask(server)
    with pytest.raises(comm.RankwiseError, match=r"lm_head\.weight differs from the embedding"):
        push(server, weights | {"lm_head.weight": -embedding})
    assert (before[0], ask(server)) == (version, before)


def test_a_partial_push_sends_only_its_tensors(server, trainers, folder):
    old, new = other_weights(folder, seed=18), other_weights(folder, seed=19)
    push(server, old)
    _, before = ask(server)
    (version, one), (_, other) = trainers.execute(
        push_as, "fsdp", {UP: new[UP]}, server.url, partial=True
    )
    assert (one + other).total() == 2 * new[UP].numel()
    answered, logprobs = ask(server)
    assert answered == version
    assert (push(server, old | {UP: new[UP]}), logprobs) == ask(server)
    assert logprobs != before


def test_ranks_that_ask_for_different_pushes_are_refused(server, trainers, folder):
    before, weights = ask(server), other_weights(folder, seed=20)
    calls = [
        worker.execute_async(comm.push_weights, weights, server.url, KEY, partial=bool(rank))
        for rank, worker in enumerate(trainers.workers)
    ]
    for call in calls:
        with pytest.raises(comm.SetupError, match="ranks 0 and 1 differ in `partial`"):
            call.result(100)
    assert ask(server) == before


def test_a_pushed_adapter_equals_the_saved_one_and_replaces_its_namesake(server, folder):
    (base, plain), (_, expected) = ask(server), ask(server, model="saved")
    first = push(server, tiny_peft_model(folder, seed=2), adapter="policy")
    version, replaced = ask(server, model="policy")
    assert version == first
    second = push(server, tiny_peft_model(folder, seed=1), adapter="policy")
    hits = server.metric("prefix_cache_hits_total")
    assert ask(server, model="policy") == (second, expected)
    assert server.metric("prefix_cache_hits_total") == hits
    assert (first, second) == (f"{base}+adapter-1", f"{base}+adapter-2")
    assert replaced != expected != plain
    assert ask(server) == (base, plain)
    assert server.client.models.retrieve("policy").parent == server.name

    broken = tiny_peft_model(folder, seed=3)
    next(x for x in broken.parameters() if x.requires_grad).data[0, 0] = torch.nan
    for model, name, message in [
        (broken, "policy", "adapter 'policy' has values in .* that are not finite"),
        (tiny_peft_model(folder, modules_to_save=["lm_head"]), "policy", "lm_head.* a gradient"),
        (tiny_peft_model(folder, target_modules=["embed_tokens"]), "policy", "the embeddings"),
        (tiny_peft_model(folder), server.name, "is the base model's name"),
    ]:
        with pytest.raises(comm.SetupError, match=message):
            push(server, model, adapter=name)
    assert ask(server, model="policy") == (second, expected)


def test_an_adapter_is_refused_while_a_merged_one_is_served(server, folder):
    version = push(server, model := tiny_peft_model(folder, seed=1))
    with pytest.raises(comm.SetupError, match=f"{version} has an adapter merged in"):
        push(server, model, adapter="policy")
    version = push(server, other_weights(folder, seed=22))
    assert push(server, model, adapter="policy").startswith(version)


def test_an_adapter_that_stalls_changes_nothing_and_lets_the_next_push_go(server, trainers, folder):
    push(server, weights := other_weights(folder, seed=21))
    _, before = ask(server, model="saved")
    with paused_push(server, tiny_peft_model(folder), adapter="saved", timeout=1) as pushing:
        version, _ = trainers.execute(comm.push_weights, weights, server.url, KEY)
    with pytest.raises(comm.CollectiveTimeoutError, match="called off after 1 s"):
        pushing.result()
    assert ask(server, model="saved") == (version, before)


def push_adapter_as(strategy, folder, url):
    from torch.distributed.fsdp import fully_shard

    wrap = fully_shard if strategy == "fsdp" else torch.nn.parallel.DistributedDataParallel
    model = torch.compile(wrap(tiny_peft_model(folder, seed=1)))
    return comm.push_weights(model, url, KEY, adapter=strategy)


@pytest.mark.heavy
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_adapter_from_several_ranks(server, trainers, folder, strategy):
    version, same = trainers.execute(push_adapter_as, strategy, folder, server.url)
    assert version == same
    assert ask(server, model=strategy) == (version, ask(server, model="saved")[1])


@pytest.mark.heavy
def test_the_adapter_that_is_the_model_is_replaced_by_name_and_never_doubled(folder):
    with serving(tiny_adapter(folder, 1), "--weights-key", KEY) as server:
        _, before = ask(server)
        with pytest.raises(comm.SetupError, match="would apply on top of the merged one"):
            push(server, tiny_peft_model(folder, 2))
        version = push(server, tiny_peft_model(folder, 2), adapter=server.name)
        assert ask(server)[0] == version
        assert ask(server)[1] != before
        assert (push(server, tiny_peft_model(folder, 1), adapter=server.name), before) == ask(
            server
        )


def test_only_the_weights_key_may_push(server, folder):
    before = ask(server)
    for key in ("api key", "wrong"):
        with pytest.raises(ValueError, match=r"401; give the key .* --weights-key"):
            comm.push_weights(other_weights(folder, seed=11), server.url, key)
    keyed = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 60}
    assert requests.get(f"{server.url}/v1/models", **keyed).status_code == 401
    place = ["host", "network", None, "127.0.0.1"]
    update = {"job": "j", "rank": 0, "world_size": 1, "timeout": 5, "place": place, "holdings": []}
    for body in ("{", *(json.dumps(update | bad) for bad in ({"rank": 1}, {"world_size": 10**9}))):
        assert requests.post(f"{server.url}/push_weights", body, **keyed).status_code == 400
    assert ask(server) == before


def test_a_trainer_of_another_version_is_named(server):
    headers = {"Authorization": f"Bearer {KEY}", "Rankwise-Version": "9.9+g1 <b>"}
    answer = requests.post(f"{server.url}/push_weights", "{}", headers=headers, timeout=60)
    message = answer.json()["error"]["message"]
    assert "the trainer on 127.0.0.1 has Rankwise 9.9+g1%20%3Cb%3E, but" in message
    assert server.get("/version").json()["version"] in message


def test_a_push_past_16_open_ones_is_refused_until_one_ends(server, folder):
    weights, before = other_weights(folder, seed=11), ask(server)
    place = ["host", "network", None, "127.0.0.1"]
    update = {"rank": 0, "world_size": 2, "timeout": 100, "place": place, "holdings": []}
    options = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 60, "stream": True}

    def post(job):
        return requests.post(f"{server.url}/push_weights", json=update | {"job": job}, **options)

    def has_room():
        with post("probe") as answer:
            return answer.status_code == 200

    with contextlib.ExitStack() as waiting:
        assert [waiting.enter_context(post(str(job))).status_code for job in range(16)] == [
            200
        ] * 16
        with pytest.raises(ValueError, match="16 pushes are open"):
            push(server, weights)
        assert ask(server) == before
    eventually(has_room)
    assert push(server, weights) == ask(server)[0] != before[0]


def test_a_rank_that_never_comes_is_named(server, trainers, folder):
    before, weights = ask(server), other_weights(folder, seed=12)
    with pytest.raises(comm.CollectiveTimeoutError, match="training rank 0 did not call") as late:
        trainers.workers[1].execute(comm.push_weights, weights, server.url, KEY, timeout=3)
    assert late.value.missing_ranks == [0]
    assert ask(server) == before
    assert trainers.execute(comm.push_weights, weights, server.url, KEY) == [ask(server)[0]] * 2


def test_a_push_that_dies_halfway_leaves_the_old_weights(server, trainers, folder):
    """It comes after the other tests that need `trainers`, since it kills one."""
    before, weights = ask(server), other_weights(folder, seed=13)
    survivor, victim = trainers.execute_async(
        push_and_signal, weights, server.url, signal.SIGKILL, 1
    )
    with pytest.raises(comm.PeerLostError, match="signal 9"):
        victim.result(100)
    with pytest.raises(comm.RankwiseError, match="training rank 1 died"):
        survivor.result(100)
    assert ask(server) == before
    assert push(server, weights) == ask(server)[0]


def check_open_requests_go_on(server, folder, strike):
    """On a whole push, a partial one and an adapter, through `strike`, which ends a worker."""
    restarts = server.log.count("Restarting the workers")
    push(server, other_weights(folder, seed=14 + restarts))
    push(server, {UP: other_weights(folder, seed=13)[UP]}, partial=True)
    push(server, tiny_peft_model(folder, seed=restarts), adapter="policy")

    def open_streams():
        options = {"seed": 1, "logprobs": 1, "stream": True} | LONG
        return [server.complete(PROMPT, model=x, **options) for x in (server.name, "policy")]

    def read(stream):
        chunks = [(x.system_fingerprint, x.choices[0].logprobs) for x in stream]
        return [(version, each) for version, x in chunks for each in x.token_logprobs]

    expected, victim = list(map(read, open_streams())), server.workers()[1]
    streams, tokens = open_streams(), server.metric("generation_tokens_total")
    eventually(lambda: server.metric("generation_tokens_total") > tokens)
    victim.suspend()  # so that the requests can't end first
    assert server.metric("num_requests_running")
    strike(victim)
    assert list(map(read, streams)) == expected
    assert server.log.count("Restarting the workers") > restarts


def test_pushed_weights_outlive_the_workers(server, folder):
    check_open_requests_go_on(server, folder, lambda victim: victim.kill())


@pytest.mark.heavy
def test_frozen_and_dying_processes(folder):
    flags = ("-pp", 2, "--weights-key", KEY, "--worker-timeout", 10)
    weights = other_weights(folder, seed=15)
    with serving(folder, *flags) as server, comm.WorkerGroup(1, launcher="mp") as group:
        before = ask(server)
        frozen = group.workers[0].execute_async(
            push_and_signal, weights, server.url, signal.SIGSTOP
        )
        trainer = psutil.Process(group.workers[0].metadata.pid)
        eventually(lambda: trainer.status() == psutil.STATUS_STOPPED)
        assert ask(server) == before
        with pytest.raises(comm.CollectiveTimeoutError, match="waited for another push"):
            push(server, weights, timeout=0.1)
        assert push(server, weights) == "weights-1"
        trainer.resume()
        with pytest.raises(comm.RankwiseError, match="training rank 0 sent nothing for 10 s"):
            frozen.result(100)

        before = ask(server)
        for fault in ("kill", "suspend"):
            with paused_push(server, other_weights(folder, seed=16)) as pushing:
                getattr(server.workers()[1], fault)()
            with pytest.raises(comm.RankwiseError, match="rank 1"):
                pushing.result()
            eventually(lambda: server.get("/health").status_code == 503)
            assert ask(server) == before

        with paused_push(server, weights) as pushing:
            server.program.kill()
            server.program.wait(10)
        with pytest.raises(comm.PeerLostError, match=r"the server .* died"):
            pushing.result()


@pytest.mark.heavy
def test_a_push_that_outwaits_its_timeout_lets_the_held_requests_go(folder):
    with serving(folder, "--weights-key", KEY, "--max-num-seqs", 1) as server:
        before, weights = ask(server), other_weights(folder, seed=16)
        with ThreadPoolExecutor(1) as pool:
            with server.complete(PROMPT, stream=True, n=128, **LONG):  # one after another
                eventually(lambda: server.metric("num_requests_running"))
                pushing = pool.submit(push, server, weights, timeout=2)
                with pytest.raises(comm.CollectiveTimeoutError, match="earlier requests still"):
                    pushing.result()
            assert ask(server) == before
            with paused_push(server, weights) as pushing:
                server.program.terminate()
                assert server.program.wait(30) == 0
            with pytest.raises(comm.RankwiseError, match="shutting down"):
                pushing.result()


def check_against_a_fresh_server(server, folder, ranks, strategy, tmp_path):
    weights = other_weights(folder, seed=17, dtype=torch.bfloat16)
    with comm.WorkerGroup(ranks, launcher="mp") as group:
        join_ranks(group, tmp_path)
        (version, _), *_ = group.execute(push_as, strategy, weights, server.url)
    with serving(saved(weights, folder, tmp_path), *COMMON) as fresh:
        assert ask(server, echo=True) == (version, ask(fresh, echo=True)[1])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "flags", "ranks", "strategy"),
    [
        (FAMILIES[0], ("-tp", 4), 3, "fsdp"),
        (FAMILIES[1], ("-pp", 3, JOINED), 2, "ddp"),
        (FAMILIES[2], ("--load-format", "dummy"), 1, "fsdp"),
        (FAMILIES[3], ("-tp", 3, JOINED), 4, "grid"),
        (FAMILIES[4], ("-tp", 2, "-pp", 2), 3, "fsdp"),
        (FAMILIES[5], ("-tp", 2, "-pp", 2), 4, "grid"),
        ("granitemoe", ("-tp", 2, "-pp", 2, "--enable-expert-parallel"), 3, "fsdp"),
    ],
)
def test_families_and_layouts(family, flags, ranks, strategy, tmp_path):
    folder = tiny_checkpoint(family)
    with serving(folder, *COMMON, *flags, "--weights-key", KEY) as server:
        check_against_a_fresh_server(server, folder, ranks, strategy, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("frontend", [(), (JOINED,)])
def test_across_ray_nodes(folder, frontend, tmp_path, monkeypatch):
    with ray_cluster({"num_cpus": 0}, {"num_cpus": 2}, {"num_cpus": 2}) as cluster:
        environment = os.environ | {"RAY_ADDRESS": cluster.address}
        flags = ("-tp", 2, "-pp", 2, "--weights-key", KEY, "--enable-lora", *frontend)
        with serving(folder, *COMMON, *flags, env=environment) as server:
            monkeypatch.setenv("RANKWISE_NODE_ID", "the trainers'")
            check_against_a_fresh_server(server, folder, 2, "fsdp", tmp_path)
            check_open_requests_go_on(server, folder, lambda victim: victim.kill())
            node = next(iter(cluster.worker_nodes))
            check_open_requests_go_on(server, folder, lambda _: cluster.remove_node(node, False))
