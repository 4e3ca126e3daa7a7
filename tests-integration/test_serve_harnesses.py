"""lm-eval and guidellm, unchanged and through their command lines."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from testkit.models import SMOL, reference_continuation, reference_logits
from testkit.processes import run
from testkit.servers import serving

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

NEW_TOKENS = 12
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a fish", "Köln"], "answer": 0},
    {"text": "One, two, three,", "choices": ["tree", "four", "a hundred and six"], "answer": 1},
    {"text": "The opposite of hot is", "choices": ["cold", "seven", "warm"], "answer": 2},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": NEW_TOKENS, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, "--dtype", "float32", "--max-model-len", 2048, api_key="key") as server:
        yield server


@pytest.fixture(scope="module")
def folder(server):
    """The files that the server has fetched, since the harnesses run offline."""
    return snapshot_download(SMOL, allow_patterns="tokenizer*", local_files_only=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def harness(name, *arguments, cwd):
    switches = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    ours = {"OPENAI_API_KEY": "key", "HF_DATASETS_CACHE": str(cwd / "datasets")}
    environment = os.environ | dict.fromkeys(switches, "1") | ours
    result = run([Path(sys.executable).with_name(name), *arguments], cwd=cwd, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr


def lm_eval(cwd, tasks, *flags):
    """Each task's metrics, and its answers in the questions' order."""
    (cwd / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
        "test_split": "test",
        "doc_to_text": "text",
        "doc_to_target": "answer",
    }
    for name in tasks:
        (cwd / f"{name}.yaml").write_text(json.dumps({"task": name} | common | TASKS[name]))
    flags += ("--tasks", ",".join(tasks), "--include_path", cwd)
    harness("lm_eval", *flags, "--log_samples", "--output_path", "out", cwd=cwd)
    answers = {}
    for name in tasks:
        (path,) = cwd.glob(f"out/*/samples_{name}_*.jsonl")
        samples = map(json.loads, path.read_text().splitlines())
        answers[name] = [s["filtered_resps"] for s in sorted(samples, key=lambda s: s["doc_id"])]
    (path,) = cwd.glob("out/*/results_*.json")
    return json.loads(path.read_text())["results"], answers


def reference_score(tokenizer, text, choice):
    """The choice's log-likelihood, and whether greedy decoding gives it."""
    start, tokens = len(tokenizer.encode(text)), tokenizer.encode(f"{text} {choice}")
    logprobs = reference_logits(SMOL, tokens).log_softmax(-1)[start - 1 : -1]
    wanted = torch.tensor(tokens[start:])
    return logprobs.gather(1, wanted[:, None]).sum().item(), logprobs.argmax(1).equal(wanted)


def reference_text(tokenizer, prompt):
    tokens = reference_continuation(SMOL, tokenizer.encode(prompt), NEW_TOKENS)
    return tokenizer.decode(tokens).partition(tokenizer.eos_token)[0].partition(".")[0]


def test_lm_eval_scores_and_generates_as_transformers_does(server, folder, tokenizer, tmp_path):
    model = f"model={SMOL},base_url={server.url}/v1/completions,tokenizer={folder},max_retries=1"
    flags = ("--model", "local-completions", "--model_args", model, "--batch_size", "4")
    metrics, answers = lm_eval(tmp_path, ["choose", "write"], *flags)
    right = 0
    for question, found in zip(QUESTIONS, answers["choose"], strict=True):
        wanted = [reference_score(tokenizer, question["text"], x) for x in question["choices"]]
        assert [(float(score), str(is_greedy)) for score, is_greedy in found] == [
            (pytest.approx(score, abs=1e-3), str(is_greedy)) for score, is_greedy in wanted
        ]
        right += wanted.index(max(wanted)) == question["answer"]
    assert metrics["choose"]["acc,none"] == pytest.approx(right / len(QUESTIONS))
    assert answers["write"] == [[reference_text(tokenizer, each["text"])] for each in QUESTIONS]


def test_lm_eval_chats_as_transformers_does(server, tokenizer, tmp_path):
    model = f"model={SMOL},base_url={server.url}/v1/chat/completions,num_concurrent=2,max_retries=1"
    flags = ("--model", "local-chat-completions", "--model_args", model, "--apply_chat_template")
    _, answers = lm_eval(tmp_path, ["write"], *flags)
    chats = [[{"role": "user", "content": each["text"]}] for each in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    assert answers["write"] == [[reference_text(tokenizer, prompt)] for prompt in prompts]


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_has_every_request_answered(
    server, folder, tokenizer, tmp_path, monkeypatch, route
):
    # guidellm 0.8 signals its end just before it queues the last result, and drops that result if
    # a poll runs out in between. So a poll must outlast the wait for an answer.
    monkeypatch.setenv("GUIDELLM__MP_POLL_INTERVAL", "5")
    before = server.metric("generation_tokens_total")
    harness(
        *("guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={server.url},request_format={route},api_key=key"),
        *("--tokenizer", f"kind=huggingface_auto,model={folder}"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"),
        *("--data", f"kind=synthetic_text,prompt_tokens=32,output_tokens={NEW_TOKENS}"),
        *("--output", "kind=json,path=report.json"),
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (6, [], [])
    for request in requests["successful"]:
        body = json.loads(request["request_args"])["body"]
        prompt = body.get("prompt") or tokenizer.apply_chat_template(
            [{"role": "user", "content": body["messages"][0]["content"][0]["text"]}],
            add_generation_prompt=True,
            tokenize=False,
        )
        counts = (request["prompt_tokens"], request["output_tokens"])
        assert counts == (len(tokenizer.encode(prompt)), NEW_TOKENS)
    assert server.metric("generation_tokens_total") - before == 6 * NEW_TOKENS
