"""The engines that `serve.py` and `gpu.py` compare. Every method returns tokens a second."""

import asyncio
import itertools
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from benchkit import PLAIN
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._models.spec import ModelSpec
from testkit.models import random_tokens

CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "rankwise-bench").expanduser()
DECODED = 64
BATCH, BATCH_PROMPT = 16, 128
KV_CACHE = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"  # as in 5.17
# Float16, as llama.cpp has it. With no prefix cache, every round computes its whole prompt.
ENGINE_OPTIONS = {
    "device": "cpu",
    "dtype": "float16",
    "enable_prefix_caching": False,
    "max_model_len": 4096,
    "speculative_config": PLAIN,
}


def prompt_of(length: int, vocab: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(vocab), k=length)


def batch_prompts(vocab: int = 256) -> list[list[int]]:
    return [prompt_of(BATCH_PROMPT, vocab, seed) for seed in range(BATCH)]


def bytes_per_token(spec: ModelSpec, context: int, weight_bytes: int | None = None) -> float:
    """Decoding must read each weight and cached number once. They have 16 bits, by default."""
    weights = sum(map(spec.weights_of, range(spec.layers))) + spec.vocab_size * spec.hidden_size
    cached = 2 * spec.layers * spec.kv_heads * spec.head_size * (context + DECODED / 2)
    return (weight_bytes or 2 * weights) + 2 * cached


class Rankwise:
    def __init__(self, llm: LLM, decoded: int = DECODED) -> None:
        self._service, self._decoded = llm._service, decoded
        self.decode(1)

    def _token_times(self, prompts: list[list[int]], count: int) -> list[float]:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        start, requests = (
            time.perf_counter(),
            [TokenizedRequest(prompt, params) for prompt in prompts],
        )
        deltas = self._service.stream(self._service.prepare(requests))
        return [time.perf_counter() - start for _ in deltas]

    def decode(self, context: int) -> float:
        times = self._token_times([random_tokens(context)], self._decoded + 1)
        return self._decoded / (times[-1] - times[0])

    def decode_together(self, streams: int) -> float:
        """Their prompts are of one token, so every step is a decoding step."""
        prompts = [prompt_of(1, 256, seed) for seed in range(streams)]
        return streams * self._decoded / self._token_times(prompts, self._decoded)[-1]

    def prefill(self, length: int, vocab: int = 256) -> float:
        return length / self._token_times([prompt_of(length, vocab)], 1)[0]

    def batch(self) -> float:
        return BATCH * self._decoded / self._token_times(batch_prompts(), self._decoded)[-1]


def batch_through_http(
    url: str, prompts: Sequence[list[int]] = (), models: Sequence[str] = (), temperature: float = 0
) -> float:
    """Each request streams on a connection of its own, and they take turns among `models`. The
    client is bare, since it shares the cores with the server."""
    host, _, port = url.removeprefix("http://").partition(":")

    async def ask(prompt: list[int], model: str | None) -> int:
        fields = {"prompt": prompt, "model": model, "temperature": temperature}
        fields |= {"max_tokens": DECODED, "ignore_eos": True}
        body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
        reader, writer = await asyncio.open_connection(host, int(port))
        head = (
            "POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Type: application/json"
        )
        writer.write(
            f"{head}\r\nHost: {host}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        events = (await reader.read()).split(b"data: ")
        writer.close()
        return int(json.loads(events[-2].partition(b"\n")[0])["usage"]["completion_tokens"])

    async def ask_all() -> float:
        requests = map(ask, prompts or batch_prompts(), itertools.cycle(models or [None]))
        start = time.perf_counter()
        return sum(await asyncio.gather(*requests)) / (time.perf_counter() - start)

    return asyncio.run(ask_all())


def gguf_of(checkout: Path, model: Path, kind: str) -> Path:
    """The model as llama.cpp's own converter and quantiser write it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    if not (path := CACHE / f"{model.name}-{kind}.gguf").exists():
        unfinished = path.with_suffix(".part")
        if kind == "f16":
            command = [sys.executable, checkout / "convert_hf_to_gguf.py", model]
            command += ["--outtype", kind, "--outfile", unfinished]
        else:
            whole = gguf_of(checkout, model, "f16")
            command = [checkout / "build/bin/llama-quantize", whole, unfinished, kind]
        subprocess.run(command, check=True, capture_output=True)
        unfinished.rename(path)
    return path


class LlamaCpp:
    """Its own benchmark programs, which neither sample nor serve."""

    def __init__(self, checkout: Path, gguf: Path, threads: int) -> None:
        self._programs, self._common = checkout / "build/bin", ["-m", gguf, "-t", threads]

    def _output(self, program: str, *flags: object) -> subprocess.CompletedProcess[str]:
        command = [self._programs / program, *self._common, *flags]
        return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)

    def perplexity(self, text: Path, context: int, chunks: int) -> float:
        flags = ["-f", text, "-c", context, "--chunks", chunks, "--no-escape"]
        output = self._output("llama-perplexity", *flags)
        return float((output.stdout + output.stderr).partition("PPL = ")[2].split()[0])

    def speculate(
        self, draft: Path, prompt: str, most: int, flash_attention: str, longest: int, least: float
    ) -> tuple[int, float]:
        """The tokens of a greedy answer and their seconds, with drafts of at most `longest` tokens
        that each have a probability of at least `least`."""
        flags = ["-md", draft, "--spec-type", "draft-simple", "--spec-draft-n-max", longest]
        flags += ["--spec-draft-p-min", least, "-fa", flash_attention, "-c", 512, "-n", most]
        flags += ["--temp", 0, "--top-k", 1, "-p", prompt, "--no-escape"]
        output = self._output("llama-speculative-simple", *flags)
        ((tokens, seconds),) = re.findall(r"decoded +(\d+) tokens in +(\S+)", output.stderr)
        return int(tokens), float(seconds)

    def _run(self, program: str, flash_attention: str, *flags: object) -> Any:
        output = self._output(program, "-fa", flash_attention, *flags)
        return json.loads(next(line for line in output.stdout.splitlines() if line.startswith("{")))

    def _bench(self, flash_attention: str, *flags: object) -> float:
        return float(
            self._run("llama-bench", flash_attention, "-r", 1, "-o", "jsonl", *flags)["avg_ts"]
        )

    def decode(self, context: int, flash_attention: str) -> float:
        return self._bench(flash_attention, "-p", 0, "-n", DECODED, "-d", context)

    def prefill(self, length: int, flash_attention: str) -> float:
        return self._bench(flash_attention, "-p", length, "-n", 0)

    def batch(self, flash_attention: str) -> float:
        shape = ["-npp", BATCH_PROMPT, "-ntg", DECODED, "-npl", BATCH, "-c", 4096]
        result = self._run(
            "llama-batched-bench", flash_attention, *shape, "--output-format", "jsonl"
        )
        return float(BATCH * DECODED / result["t"])


class Transformers:
    """Bare forward calls, in whichever dtype a short trial finds fastest for the kind of work."""

    def __init__(self, model: Path) -> None:
        load = transformers.AutoModelForCausalLM.from_pretrained
        dtypes = (torch.float32, torch.bfloat16, torch.float16)
        models = [load(model, dtype=dtype).requires_grad_(False) for dtype in dtypes]

        def fastest(prompt: int, count: int) -> Any:
            def seconds(each: Any) -> float:
                return self._token_times(each, [random_tokens(prompt)], count)[-1]

            return min(((seconds(each), each) for each in models * 3), key=lambda x: x[0])[1]

        self._for_decode, self._for_prefill = fastest(1, 16), fastest(16, 1)

    @staticmethod
    @torch.inference_mode()
    def _step(model: Any, tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
        output = model(tokens, logits_to_keep=1, **{KV_CACHE: cache})
        return output.logits.argmax(-1), output[KV_CACHE]

    def _token_times(self, model: Any, prompts: list[list[int]], count: int) -> list[float]:
        state = (torch.tensor(prompts, device=model.device), None)
        start, times = time.perf_counter(), []
        for _ in range(count):
            state = self._step(model, *state)
            state[0].tolist()  # waits for a GPU
            times.append(time.perf_counter() - start)
        return times

    def decode(self, context: int) -> float:
        # A long prompt takes minutes in a 16-bit type that the CPU lacks.
        model = self._for_decode if context == 1 else self._for_prefill
        times = self._token_times(model, [random_tokens(context)], DECODED + 1)
        return DECODED / (times[-1] - times[0])

    def prefill(self, length: int) -> float:
        return length / self._token_times(self._for_prefill, [random_tokens(length)], 1)[0]

    def batch(self) -> float:
        return BATCH * DECODED / self._token_times(self._for_prefill, batch_prompts(), DECODED)[-1]
