"""What a server tells its operator: the log and the metrics."""

import re
import subprocess

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from testkit.models import tiny_checkpoint
from testkit.processes import eventually, started
from testkit.servers import RANKWISE, serving

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"
SECRET = "a secret prompt"
# All that the queries of vLLM's Grafana dashboards read.
DASHBOARD = [
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"),
    *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
]
DASHBOARD_HISTOGRAMS = [
    *("e2e_request_latency_seconds", "time_to_first_token_seconds", "inter_token_latency_seconds"),
    *("request_time_per_output_token_seconds", "request_queue_time_seconds"),
    *("request_prefill_time_seconds", "request_decode_time_seconds", "request_prompt_tokens"),
    *("request_generation_tokens", "request_max_num_generation_tokens", "iteration_tokens_total"),
]


@pytest.fixture(scope="module")
def server():
    model = tiny_checkpoint("llama", max_position_embeddings=32768)
    with serving(
        model, "--max-num-seqs", 1, "--disable-access-log-for-endpoints", "/metrics"
    ) as server:
        yield server


def line_of(server, answer):
    return server.await_log(rf"(?m)^{STAMP} (.* id={answer.headers['x-request-id']} .*)$", 10)[1]


def test_the_start_is_summarised(server):
    assert re.search(
        rf"{STAMP} INFO Engine ready: device cpu, dtype float32, kernels native \w+, layout tp 1 x "
        r"pp 1, speculation ngram \(up to 15 tokens\), context 32768 tokens, "
        r"KV cache 32768 tokens \(\d+ MiB of float32\)\n",
        server.log,
    )


def test_each_request_has_a_line_without_its_prompt(server):
    body = {"prompt": SECRET, "max_tokens": 3, "ignore_eos": True}
    answer = server.post("/v1/completions", body)
    assert re.fullmatch(
        rf"INFO POST /v1/completions 200 id=\w+ client=127.0.0.1 response={answer.json()['id']} "
        r"prompt_tokens=15 cached_tokens=0 output_tokens=3 finish=length queue=\d+ms "
        r"prefill=\d+ms first_token=\d+ms decode=\d+ms total=\d+ms",
        line_of(server, answer),
    )
    bad = server.post("/v1/completions", body | {"stop": [SECRET, ""]})
    assert SECRET in bad.text
    assert re.match(r"WARNING POST \S+ 400 .* field=stop ", line_of(server, bad))
    late = server.post(
        "/v1/completions", body | {"stream": True, "allowed_token_ids": [97], "bad_words": ["a"]}
    )
    assert (late.status_code, line_of(server, late).split()[3]) == (200, "400")
    server.get("/metrics")
    assert SECRET not in server.log
    assert "/metrics" not in server.log


def test_a_clients_id_is_used_and_its_text_stays_text(server):
    answer = requests.post(
        f"{server.url}/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": "mine-1"}
    )
    assert (answer.headers["x-request-id"], answer.json()["id"]) == ("mine-1", "cmpl-mine-1")
    forged = "x\nFORGED\x1b[2J"
    for answer in [
        server.post("/v1/completions", {"prompt": "a", "request_id": forged, forged: 1}),
        server.get("/x%0AFORGED%1b[2J"),
    ]:
        assert line_of(server, answer)
    assert not re.search(r"\x1b|(?m:^(\S+ \S+ [A-Z]+ )?FORGED)", server.log)


def test_an_unknown_field_is_ignored_and_logged_once(server):
    body = {"prompt": "a", "seed": 1}
    plain = server.post("/v1/completions", body).json()["choices"]
    for _ in range(2):
        extra = {"made_up": 1, "store": True, "use_beam_search": False, "metadata": {"a": "b"}}
        assert server.post("/v1/completions", body | extra).json()["choices"] == plain
    names = re.findall(r'WARNING Ignoring the unknown field "(\w+)"', server.log)
    assert names == ["made_up"]


def test_an_unknown_route_lists_the_routes(server):
    for answer, status in [
        (server.post("/v1/audio/speech", {}), 404),
        (server.get("/tokenize"), 405),
    ]:
        assert answer.status_code == status
        for route in (
            "POST /v1/responses",
            "POST /v1/messages",
            "GET /v1/models/{id}",
            "POST /tokenize",
        ):
            assert route in answer.json()["error"]["message"]


def test_a_busy_server_logs_its_throughput_and_times_the_queue(server):
    queued = server.metric("request_queue_time_seconds_sum")
    endless = {"max_tokens": 32000, "n": 2, "stream": True, "extra_body": {"ignore_eos": True}}
    with server.complete("a", **endless) as hog:
        waiting = server.complete("b", max_tokens=1, stream=True)
        eventually(lambda: server.metric("num_requests_waiting") >= 1)
        start = len(server.log)
        line = (
            rf"{STAMP} INFO Throughput: .* generation [1-9][\d.]* tokens/s; 1 running, [12] waiting"
        )
        eventually(lambda: re.search(line, server.log[start:]), 60)
    assert list(waiting)
    assert line_of(server, hog.response).split()[3] == "499"
    reported = int(re.search(r"queue=(\d+)ms", line_of(server, waiting.response))[1])
    gained = server.metric("request_queue_time_seconds_sum") - queued
    assert gained > 0
    assert gained == pytest.approx(reported / 1000, abs=0.001)


def test_the_dashboards_metrics_fill(server):
    def samples():
        families = text_string_to_metric_families(server.get("/metrics").text)
        found = (sample for family in families for sample in family.samples)
        return {
            (x.name.removeprefix("vllm:"), x.labels.get("status")): x.value
            for x in found
            if x.labels.get("model_name") == server.name
        }

    before = samples()
    server.complete([1] * 20, max_tokens=5, n=2, extra_body={"ignore_eos": True})
    server.post("/v1/completions", {})
    gains = {key: value - before[key] for key, value in samples().items()}
    assert all((name, None) in gains for name in DASHBOARD)
    assert all(
        gains[f"{name}_{part}", None] > 0
        for name in DASHBOARD_HISTOGRAMS
        for part in ("bucket", "sum", "count")
    )
    counted = [
        "request_prompt_tokens",
        "request_generation_tokens",
        "request_max_num_generation_tokens",
        "iteration_tokens_total",
    ]
    assert [gains[f"{name}_sum", None] for name in counted] == [40, 10, 5, 48]
    assert (gains["request_errors_total", "400"], gains["worker_restarts_total", None]) == (1, 0)


@pytest.mark.heavy
def test_a_log_that_nobody_reads_does_not_stop_the_server():
    command = [RANKWISE, "serve", tiny_checkpoint("llama"), "--port", "0"]
    with started(command, stderr=subprocess.PIPE) as program, requests.Session() as session:
        url = next(
            filter(None, (re.search(r"Serving .+ at (\S+)", str(x)) for x in program.stderr))
        )[1]
        for _ in range(600):  # several times what a pipe holds
            assert session.get(f"{url}/{'a' * 300}", timeout=30).status_code == 404
        assert session.post(f"{url}/completions", json={"prompt": "a"}, timeout=30).ok
        program.terminate()
        assert program.wait(15) == 0
