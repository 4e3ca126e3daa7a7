"""A server whose workers are on two hosts, and a client on yet another."""

import contextlib
import itertools
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
import torch
import torch.distributed as dist

from rankwise import comm
from rankwise.serve import LLM, SamplingParams
from testkit import greedy, models, processes, pushes
from testkit.networks import NOTICED_SECONDS, network
from testkit.servers import RANKWISE

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]
PROMPT = models.random_tokens(40)


@pytest.fixture(scope="module")
def model():
    return models.tiny_checkpoint("mistral", max_position_embeddings=100_000)


@contextlib.contextmanager
def serving(model, log, *flags, split="-pp"):
    """The head has the frontend and the engines, and the last host is left to clients."""
    with network(4) as net, log.open("w") as stderr:
        net.start_ray(0, 2, 2)
        layout = f"-tp 2 {split} 2 --host {net.hosts[0].ip} --served-model-name tiny".split()
        layout += ["--speculative-config", '{"method": "none"}']  # or a stream might beat its cut
        server = net.hosts[0].start(RANKWISE, "serve", model, *layout, *flags, stderr=stderr)
        processes.eventually(lambda: "Serving" in log.read_text() or server.poll(), 300)
        assert hosts_by_rank(log) in (["1", "1", "2", "2"], ["2", "2", "1", "1"]), log.read_text()
        try:
            yield net, server, f"http://{net.hosts[0].ip}:8000"
        finally:
            print(log.read_text())


def hosts_by_rank(log):
    """The newest workers', a replica after another."""
    pattern = r"((?:Replica \d: )?rank \d) \(pid \d+ on host-(\d)\) holds"
    return [host for _, host in sorted(dict(re.findall(pattern, log.read_text())).items())]


def logprobs(url, tokens):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0) as client:
        yield from greedy.streamed(client, "tiny", PROMPT, tokens)


def assert_as_transformers(model, received):
    expected = greedy.reference(model, PROMPT, len(received))
    torch.testing.assert_close(torch.tensor(received), expected, atol=1e-3, rtol=0)


def test_a_stream_goes_on_unchanged_after_a_stage_is_cut_off(model, tmp_path):
    def use(url):
        yield list(logprobs(url, 2000))
        stream = logprobs(url, 2000)
        yield [next(stream) for _ in range(5)]
        yield list(stream)

    with serving(model, log := tmp_path / "log") as (net, _, url):
        client = net.hosts[3].drive(use, url)
        expected, start = next(client), next(client)
        net.cut(net.hosts[2])
        processes.eventually(lambda: "Restarting" in log.read_text(), NOTICED_SECONDS)
        assert start + next(client) == expected
    (error,) = re.findall(r"error: .*", log.read_text())
    assert "on host-2) died or can't be reached" in error
    assert hosts_by_rank(log) == ["1"] * 4
    assert_as_transformers(model, expected[:30])


def by_replica(url, metric):
    found = re.findall(rf'vllm:{metric}{{.*engine="(\d)".*}} (\S+)', get(url, "/metrics").text)
    return [float(value) for _, value in sorted(found)]


def get(url, path):
    return requests.get(url + path, timeout=60)


@pytest.mark.parametrize("fault", ["cut", "kill"])
def test_a_stream_moves_unchanged_from_a_lost_host_whose_replica_is_replaced(
    model, tmp_path, fault
):
    def use(url):
        stream = logprobs(url, 90_000)
        received = [next(stream)]
        yield (lost := by_replica(url, "num_requests_running").index(1))

        def read_past_the_move():
            while (counts := by_replica(url, "generation_tokens_total"))[1 - lost] < 50:
                received.extend(itertools.islice(stream, 50))
            received.extend(itertools.islice(stream, round(sum(counts)) - len(received)))
            stream.close()

        statuses = set()
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(read_past_the_move)
            while not reading.done() or by_replica(url, "replica_serving") != [1, 1]:
                statuses.add(get(url, "/health").status_code)
                time.sleep(0.1)
            reading.result()
        yield received, statuses, by_replica(url, "moved_requests_total")[lost]
        yield list(logprobs(url, len(received)))

    with serving(model, log := tmp_path / "log", split="-dp") as (net, _, url):
        lost = next(client := net.hosts[3].drive(use, url))
        number = int(hosts_by_rank(log)[2 * lost])
        client.resume()
        net.cut(net.hosts[number]) if fault == "cut" else net.hosts[number].kill()
        received, statuses, moved = client.answer()
        assert (statuses, moved) == ({200}, 1)
        assert received == next(client)
    (error,) = re.findall(r"(Replica \d): error: (.*)", log.read_text())
    assert error[0] == f"Replica {lost}"
    assert f"on host-{number})" in error[1]
    assert hosts_by_rank(log) == [str(3 - number)] * 4
    assert_as_transformers(model, received[:30])


@pytest.mark.parametrize("split", ["-pp", "-dp"])
def test_a_trainer_on_two_hosts_pushes_its_weights(model, tmp_path, split):
    """One of its ranks is beside a stage, and sends to that through shared memory."""
    weights = pushes.other_weights(model, seed=1)

    def push(url, store, rank):
        dist.init_process_group("rankwise", store, rank=rank, world_size=2)
        yield comm.push_weights(pushes.wrapped(weights, "fsdp"), url, pushes.KEY)
        yield list(logprobs(url, 30))
        with contextlib.closing(logprobs(url, 90_000)) as busy:  # so another replica gets the next
            next(busy)
            yield list(logprobs(url, 30))

    key = ["--weights-key", pushes.KEY]
    with serving(model, tmp_path / "log", *key, split=split) as (net, _, url):
        store = f"tcp://{net.hosts[3].ip}:29500"
        ranks = [net.hosts[n].drive(push, url, store, r).resume() for r, n in enumerate((3, 1))]
        assert len({rank.answer() for rank in ranks}) == 1
        assert_as_transformers(pushes.saved(weights, model, tmp_path), first := next(ranks[0]))
        assert next(ranks[0]) == first


def test_with_no_restarts_a_cut_ends_the_stream_and_the_server(model, tmp_path):
    def use(url):
        stream = logprobs(url, 90_000)
        yield next(stream)
        with pytest.raises(openai.APIError) as caught:
            list(stream)
        yield str(caught.value), time.monotonic()

    with serving(model, tmp_path / "log", "--max-restarts", 0) as (net, server, url):
        next(client := net.hosts[3].drive(use, url))
        cut_at = net.cut(net.hosts[1])
        error, failed_at = next(client)
        assert "on host-1) died or can't be reached; check its machine" in error
        assert failed_at - cut_at < NOTICED_SECONDS
        assert server.wait(100) == 1


def answers(llm):
    """Seeded samples with their logprobs, for prompts of several lengths in one batch."""
    prompts = [{"prompt_token_ids": PROMPT[:length]} for length in (1, 17, 40)]
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3}
    params = SamplingParams(seed=5, max_tokens=40, ignore_eos=True, logprobs=3, **penalties)
    return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_hosts_give_the_bits_of_one_process_over_a_good_link_and_a_bad_one(model, split):
    def serve():
        with LLM(model, max_model_len=128, **{split: 2}) as llm:  # which a lost worker would end
            workers = llm._service.engine_client.engine.executor.group
            yield sorted(workers.execute(socket.gethostname))
            while True:
                yield answers(llm)

    with LLM(model, max_model_len=128) as llm:
        expected = answers(llm)
    with network(3) as net:
        net.start_ray(0, 1, 1)
        server = net.hosts[0].drive(serve)
        assert next(server) == ["host-1", "host-2"]
        assert next(server) == expected
        net.shape(delay=0.005, loss=0.01, rate=20e6)
        enough = retransmissions(net) + 5
        while retransmissions(net) < enough:
            assert next(server) == expected


def retransmissions(net):
    tables = (re.findall(r"Tcp: (.*)", host.run("cat", "/proc/net/snmp")) for host in net.hosts)
    return sum(int(counts.split()[names.split().index("RetransSegs")]) for names, counts in tables)
