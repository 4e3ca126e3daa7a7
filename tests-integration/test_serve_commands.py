"""`rankwise chat`, `complete`, `bench serve` and `run-batch`, with a real engine."""

import json
import os
import signal

import pytest

from rankwise.serve._cli.terminal import printable
from testkit import models
from testkit.processes import await_end, eventually, run
from testkit.servers import RANKWISE, rankwise, serving


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_batch_has_transformers_answers_in_order_and_bad_lines_fail_alone(tmp_path):
    model, out = models.tiny_checkpoint("llama"), tmp_path / "out.jsonl"
    greedy = {"model": "tiny", "temperature": 0, "ignore_eos": True, "logprobs": 0}
    prompts = [models.random_tokens(5 + seed, seed) for seed in range(6)]
    lines = [
        *(request(f"p{i}", prompt=p, max_tokens=12 - i, **greedy) for i, p in enumerate(prompts)),
        "not json",
        request("lost", "/v1/nothing"),
        request("long", prompt="x" * 5000),
        request(
            "chat",
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "Hi"}],
            max_tokens=2,
        ),
        request("choice", prompt="a", structured_outputs={"choice": ["yes"]}),
    ]
    flags = ["-i", "/dev/stdin", "-o", out, "--model", model, "--served-model-name", "tiny"]
    ran = run([RANKWISE, "run-batch", *flags, "--port", "0"], input="\n".join(lines))
    assert ran.returncode == 0, ran.stderr
    results = records(out)
    assert [each["custom_id"] for each in results[5:]] == [
        "p5",
        None,
        "lost",
        "long",
        "chat",
        "choice",
    ]
    for index, prompt in enumerate(prompts):
        tokens = prompt + models.reference_continuation(model, prompt, 12 - index)
        expected = models.reference_logits(model, tokens)[len(prompt) - 1 : -1].log_softmax(1)
        [choice] = results[index]["response"]["body"]["choices"]
        logprobs = choice["logprobs"]["token_logprobs"]
        assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
    assert [each["response"]["status_code"] for each in results[7:]] == [404, 400, 200, 200]
    assert results[-1]["response"]["body"]["choices"][0]["text"] == "yes"
    errors = [each["error"] for each in results if each["error"]]
    assert [error["line"] for error in errors] == [7, 8, 9]
    assert all(error["message"] in ran.stderr for error in errors)
    assert ran.stderr.count("--port is ignored") == 1
    assert "8 succeeded, 3 failed" in ran.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(("blow", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("worker", 1)])
def test_a_stopped_batch_keeps_what_is_finished(blow, status, tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (request(str(i), prompt="a", max_tokens=50, ignore_eos=True) for i in range(100_000))
    source.write_text("\n".join(lines))
    flags = ["--model", models.tiny_checkpoint("llama"), "--max-restarts", 0, "--max-num-seqs", 8]
    with rankwise("run-batch", "-i", source, "-o", out, *flags) as batch:
        eventually(lambda: out.exists() and out.stat().st_size, 150)
        processes = batch.processes()
        if blow == "worker":
            batch.workers()[0].kill()
        else:
            os.killpg(batch.program.pid, getattr(signal, blow))  # as a terminal or Slurm does
        assert batch.program.wait(60) == status, batch.log
        await_end(processes)
        numbers = [int(each["custom_id"]) for each in records(out)]
        assert numbers == sorted(set(numbers))
        assert f"no result. {out}: {len(numbers)} succeeded, 0 failed" in batch.log
        assert "Traceback" not in batch.log


@pytest.fixture(scope="module")
def server():
    with serving(models.tiny_checkpoint("llama"), "--served-model-name", "t", api_key="k") as it:
        yield it


@pytest.mark.heavy
def test_chat_and_complete_print_the_servers_answers(server):
    flags = [
        "--url",
        f"{server.url}/v1",
        "--api-key",
        "k",
        "--max-tokens",
        "6",
        "--temperature",
        "0",
    ]
    options = {"max_tokens": 6, "temperature": 0}
    answers = {
        "chat": server.chat("Hello", **options).choices[0].message.content,
        "complete": server.complete("Hello", **options).choices[0].text,
    }
    for command, answer in answers.items():
        ran = run([RANKWISE, command, *flags], input="x" * 5000 + "\nHello\n")
        assert (ran.returncode, ran.stdout) == (1, printable(answer) + "\n")
        assert ran.stderr.startswith("error: line 1: the server answered 400")


@pytest.mark.heavy
@pytest.mark.parametrize(("backend", "template"), [("vllm", ""), ("openai-chat", "user: ")])
def test_bench_serve_counts_what_the_server_counts(server, backend, template, tmp_path):
    before = server.metric("generation_tokens_total")
    flags = f"--backend {backend} --base-url {server.url} --api-key k --dataset-name random "
    flags += "--random-input-len 20 --random-output-len 30 --num-prompts 10 --request-rate 50 "
    flags += "--max-concurrency 4 --save-result --result-filename r.json"
    ran = run([RANKWISE, "bench", "serve", *flags.split()], cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["total_input_tokens"] == 10 * (20 + len(template))
    assert result["total_output_tokens"] == server.metric("generation_tokens_total") - before == 300
    assert 0 < result["mean_ttft_ms"] < result["mean_e2el_ms"]
