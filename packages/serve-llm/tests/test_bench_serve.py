"""`rankwise bench serve`: its arithmetic, its prompts, and its load on a scripted server."""

import dataclasses
import itertools
import json
import math
import os
import signal
import statistics
import threading

import pytest
import transformers
import typer
from typer.testing import CliRunner

from rankwise.comm import SetupError
from rankwise.serve._cli import bench
from rankwise.serve._cli.benchmark.arguments import rewrite
from rankwise.serve._cli.benchmark.datasets import make_prompts
from rankwise.serve._cli.benchmark.load import arrival_times
from rankwise.serve._cli.benchmark.options import BenchOptions
from rankwise.serve._cli.benchmark.report import Measurement, ReportSettings, summarize
from rankwise.serve._cli.client.chunks import ChunkReader
from testkit import models
from testkit.scripted_server import DONE, Refused, delta, scripted_server, usage

ANSWER = [delta(role="assistant", content=""), delta(content="a"), delta(reasoning="bc")]
ENDING = [delta("length"), usage(11, 3), DONE]


def test_the_figures_are_those_worked_out_on_paper():
    measured = [
        Measurement(0, 10, 5, 12, [10.5, 11, 12], input_tokens=10, output_tokens=4),
        Measurement(1, 11, 0, 12.5, [12.5], input_tokens=20, output_tokens=1),
        Measurement(2, 11, 0, 14, [11.1], output_tokens=99, error="broke"),
    ]
    settings = ReportSettings(["ttft", "tpot", "itl", "e2el"], [75, 99.9], {"ttft": 1000})
    expected = {
        "duration": 4,
        "completed": 2,
        "failed": 1,
        "max_concurrent_requests": 2,
        "total_input_tokens": 30,
        "total_output_tokens": 5,
        "request_goodput": 0.25,
        "request_throughput": 0.5,
        "output_throughput": 1.25,
        "total_token_throughput": 8.75,
        "mean_ttft_ms": 1000,
        "std_ttft_ms": 500,
        "p75_ttft_ms": 1250,
        "p99.9_ttft_ms": 1499,
        "mean_tpot_ms": 500,
        "std_tpot_ms": 0,
        "median_itl_ms": 750,
        "mean_e2el_ms": 1750,
        "max_output_tokens_per_s": 4 / 3 + 1,
    }
    result = summarize(measured, settings)
    assert {key: result[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness):
    times = arrival_times(20000, 50, burstiness, 0)
    gaps = [later - earlier for earlier, later in itertools.pairwise([0, *times])]
    assert times[-1] == pytest.approx(400)
    assert statistics.pstdev(gaps) * 50 == pytest.approx(burstiness**-0.5, 0.05, 1e-6)
    assert arrival_times(3, math.inf, burstiness, 0) == [0, 0, 0]


def test_vllms_other_flags_warn_or_are_refused_by_name():
    line = "--metadata a=1 b_c=2 --tokenizer_mode auto --no-stream --top_k -1 --header=x=y"
    line += " --num-prompt 3 --extra-body.n 2 --no-ignore-eos"
    parameters = typer.main.get_group(bench).commands["serve"].params
    rewritten = rewrite(line.split(), parameters)
    assert rewritten.words == [
        *["--metadata=a=1", "--metadata=b_c=2", "--top-k=-1", "--header=x=y", "--num-prompts=3"],
        *["--no-ignore-eos", '--extra-body={"n": 2}', "--"],
    ]
    assert [each.split()[0] for each in rewritten.warnings] == ["--tokenizer-mode", "--no-stream"]
    with pytest.raises(SetupError, match=r"no LoRA .* --lora-modules"):
        rewrite(["--lora-modules", "a"], parameters)
    with pytest.raises(SetupError, match="no --dataset-name 'hf'"):
        BenchOptions(dataset_name="hf")
    with pytest.raises(SetupError, match="no `bench latency`"):
        CliRunner().invoke(bench_group(), ["bench", "latency"], catch_exceptions=False)


def bench_group():
    app = type(bench)()
    app.add_typer(bench, name="bench")
    return app


@pytest.mark.parametrize(
    ("flags", "api", "path"),
    [
        ({"host": "::1", "port": 1}, "http://[::1]:1/v1", "/completions"),
        (
            {"base_url": "http://h/v1/", "backend": "openai-chat"},
            "http://h/v1",
            "/chat/completions",
        ),
        ({"base_url": "http://h", "endpoint": "/a/completions"}, "http://h/a", "/completions"),
    ],
)
def test_addresses(flags, api, path):
    assert BenchOptions(**flags).urls() == (api, api + path)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(models.tiny_checkpoint("llama"))


def test_random_prompts_have_their_lengths_and_follow_the_seed(tokenizer):
    options = BenchOptions(
        num_prompts=200,
        input_len=10,
        output_len=4,
        random_prefix_len=5,
        random_range_ratio='{"input": 0.2, "output": 0.5}',
    )
    prompts = make_prompts(options, tokenizer)
    assert {len(tokenizer.encode(each.text)) for each in prompts} == {13, 14, 15, 16, 17}
    assert {each.max_tokens for each in prompts} == {2, 3, 4, 5, 6}
    assert len({each.text[:5] for each in prompts}) == 1
    assert len({each.text for each in prompts}) == 200
    assert prompts == make_prompts(options, tokenizer)
    assert prompts != make_prompts(dataclasses.replace(options, seed=1), tokenizer)


def test_files_of_prompts(tokenizer, tmp_path):
    def read(name, text, **flags):
        (path := tmp_path / "data").write_bytes(text.encode("utf-8-sig"))
        options = BenchOptions(
            dataset_name=name, dataset_path=str(path), num_prompts=3, disable_shuffle=True, **flags
        )
        return [(each.text, each.max_tokens) for each in make_prompts(options, tokenizer)]

    custom = '{"prompt": "a", "output_tokens": 2}\r\n\r\n{"prompt": "é", "output_tokens": 3}\r\n'
    assert read("custom", custom) == [("user: a", 256), ("user: é", 256), ("user: a", 256)]
    flags = {"custom_output_len": -1, "skip_chat_template": True, "no_oversample": True}
    assert read("custom", custom, **flags) == [("a", 2), ("é", 3)]
    with pytest.raises(SetupError, match=r"line 4: .*`prompt`"):
        read("custom", custom + "{}")
    turns = [["alone"], ["hi", "too short"], ["x" * 1025, "too long"], ["hello", "answer", "more"]]
    chats = [{"conversations": [{"value": text} for text in each]} for each in turns]
    assert read("sharegpt", json.dumps(chats)) == [("hello", 6)] * 3


def measure(server, folder, flags):
    words = ["--base-url", server.url, "--tokenizer", str(models.tiny_checkpoint("llama"))]
    words += ["--result-dir", str(folder / "new"), "--save-result", "--save-detailed"]
    words += f"--backend openai-chat --random-input-len 8 {flags}".split()
    ran = CliRunner().invoke(bench_group(), ["bench", "serve", *words], catch_exceptions=False)
    [saved] = (folder / "new").glob("openai-chat-infqps-*scripted-*.json")
    return ran, json.loads(saved.read_text())


@pytest.mark.parametrize(
    ("count", "most", "flag"), [(150, 150, ""), (12, 3, "--max-concurrency 3")]
)
def test_concurrency_is_the_flags_and_no_pools(count, most, flag, tmp_path):
    together, open_now, seen = threading.Barrier(most), [], []

    def script(body):
        open_now.append(body)
        seen.append(len(open_now))
        together.wait(60)
        open_now.pop()
        return ANSWER + ENDING

    with scripted_server(script) as server:
        flags = f"--num-prompts {count} {flag} --top-k 5 --header a=1 b=2 --metadata tp=2"
        ran, result = measure(server, tmp_path, flags)
    assert (ran.exit_code, result["completed"], result["request_rate"]) == (0, count, "inf")
    assert max(seen) == result["max_concurrent_requests"] == most
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (11 * count, 3 * count)
    assert {len(gaps) for gaps in result["itls"]} == {1}  # the role and the ending are no tokens
    assert server.bodies[0].items() >= {"top_k": 5, "ignore_eos": True}.items()
    assert (server.headers[0]["b"], result["tp"]) == ("2", "2")
    assert "P99 TTFT (ms):" in ran.stdout


def test_failures_are_counted_by_reason_and_waiting_for_a_slot_is_no_latency(tmp_path):
    def script(_):
        if (number := len(server.bodies)) < 3:
            raise Refused(429, "too many")
        return {3: ANSWER, 4: [server.stall], 5: ["<html>"], 6: [*ANSWER, DONE]}[number]

    with scripted_server(script) as server:
        ran, result = measure(server, tmp_path, "--num-prompts 6 --max-concurrency 1 --timeout 2")
    assert (result["completed"], result["failed"]) == (1, 5)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (8, 3)
    for said in ["2 failed: the server answered 429: too many", "ended before", "in time"]:
        assert said in ran.stderr
    assert "1 answers had no usage" in ran.stderr
    starts = result["start_times"]
    assert starts[5] >= starts[4] + result["latencies"][4]


def test_an_answer_without_text_has_a_time_to_first_token():
    silent = Measurement(0, 10, 0, 12, [], output_tokens=4)
    result = summarize([silent], ReportSettings(["ttft"], [], {"ttft": 1000}))
    assert (result["mean_ttft_ms"], result["request_goodput"]) == (2000, 0)
    chunks = [{"choices": [{"text": "", "finish_reason": reason}]} for reason in (None, "length")]
    assert [ChunkReader().read(json.dumps(each)).has_token for each in chunks] == [True, False]


def test_a_server_that_is_starting_elsewhere_is_awaited_and_the_tokenizer_found_here(tmp_path):
    name = str(models.tiny_checkpoint("llama"))
    listed = {"data": [{"id": name, "root": str(tmp_path / "absent")}]}
    with scripted_server(lambda _: ANSWER + ENDING) as server:
        server.listings = [(503, {}), (502, {}), (200, listed)]
        words = ["--base-url", server.url, "--model", name, "--num-prompts", "1"]
        words += ["--backend", "openai-chat", "--input-len", "8", "--ready-check-timeout-sec", "60"]
        ran = CliRunner().invoke(bench_group(), ["bench", "serve", *words], catch_exceptions=False)
    assert (ran.exit_code, server.listings, len(server.bodies)) == (0, [], 1)


def test_ctrl_c_reports_what_is_done(tmp_path):
    def script(_):
        if len(server.bodies) < 3:
            return ANSWER + ENDING
        os.kill(os.getpid(), signal.SIGINT)
        return [server.stall]

    with scripted_server(script) as server:
        ran, result = measure(server, tmp_path, "--num-prompts 9 --max-concurrency 1")
    assert (ran.exit_code, result["completed"], result["failed"]) == (130, 2, 0)
    assert "2 of 9 requests" in ran.stderr
