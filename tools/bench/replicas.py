"""Replicas behind one address: scaling, failover, routing, and what the frontend can carry."""

import argparse
import contextlib
import functools
import itertools
import os
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import transformers
from streams import Json, Stream, chat, message, stream_all

from benchkit import against, describe_machine, print_table
from rankwise.serve import LLM, SamplingParams
from testkit import models
from testkit.processes import eventually
from testkit.servers import Server, serving

BATCH, BATCH_TOKENS = 16, 128  # for each replica
PROMPT_WORDS, TOKENS_BEFORE_KILL = (8, 256), 16
SYSTEM_PROMPTS, SYSTEM_WORDS, USES, CLIENTS = 8, 128, 8, 8
STREAMS, STREAM_TOKENS = 1000, 128

_seeds = itertools.count()


class Servers:
    """Each is started when a part first needs it. An idle one uses no CPU."""

    def __init__(self, model: str, owned: contextlib.ExitStack) -> None:
        self.model, self._owned = model, owned

    @functools.cached_property
    def single(self) -> Server:
        return self._warm(replicas=1)

    @functools.cached_property
    def other_single(self) -> Server:
        return self._warm(replicas=1)

    @functools.cached_property
    def pair(self) -> Server:
        return self._warm(replicas=2)

    def _warm(self, replicas: int) -> Server:
        flags = ["-dp", replicas, "--max-model-len", 1024, "--max-restarts", 100]
        server = self._owned.enter_context(on_two_cores(self.model, *flags))
        stream_all([server.url], batch_of(2 * replicas, tokens=4))
        return server


@contextlib.contextmanager
def on_two_cores(model: str | Path, *flags: object) -> Iterator[Server]:
    """A replica has one thread, and doesn't speculate."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    prefix = ["env", "OMP_NUM_THREADS=1", "taskset", "--cpu-list", cores]
    with serving(model, *flags, "--speculative-config", '{"method":"none"}', prefix=prefix) as it:
        yield it


class Run(NamedTuple):
    streams: list[Stream]
    rate: float  # tokens a second
    frontend_rate: float  # tokens for each second of the frontends' CPU


def timed(
    servers: list[Server], bodies: list[Json], on_all_open: Callable[[], object] = int
) -> Run:
    def frontend_seconds() -> float:
        return sum(sum(server.program.cpu_times()[:2]) for server in servers)

    start, cpu = time.monotonic(), frontend_seconds()
    streams = stream_all([server.url for server in servers], bodies, on_all_open=on_all_open)
    seconds, cpu = time.monotonic() - start, frontend_seconds() - cpu
    tokens = sum(stream.usage["completion_tokens"] for stream in streams)
    return Run(streams, tokens / seconds, tokens / cpu)


def batch_of(count: int, tokens: int = BATCH_TOKENS) -> list[Json]:
    return [chat([message("user", next(_seeds), 8)], tokens) for _ in range(count)]


def scaling(servers: Servers, rounds: int) -> None:
    contenders = {
        "One replica": ([servers.single], BATCH, None),
        "Two replicas": ([servers.pair], 2 * BATCH, 1.85),
        "Two separate servers": ([servers.single, servers.other_single], 2 * BATCH, None),
    }
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (used, streams, _) in contenders.items():
            runs[name].append(timed(used, batch_of(streams)))
    rows = []
    for name, (_, streams, target) in contenders.items():
        pairs = zip(runs[name], runs["One replica"], strict=True)
        ratio = against(statistics.median(run.rate / one.rate for run, one in pairs), least=target)
        rate = statistics.median(run.rate for run in runs[name])
        share = statistics.median(100 * run.rate / run.frontend_rate for run in runs[name])
        rows.append([name, str(streams), against(rate), ratio, against(share)])
    header = ["With a core each", "Streams", "Tokens a second", "Over one", "Frontend, % of a core"]
    print_table("Scaling", header, rows)


def longest_gap(server: Server, words: int, victim: Callable[[], psutil.Process]) -> float:
    """In a stream during which `victim()` is killed. Its text must be as without that."""
    messages = [message("user", next(_seeds), words)]
    options = {"max_tokens": 2 * TOKENS_BEFORE_KILL, "temperature": 0}
    options["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    times, tokens = [], []
    for chunk in server.chat(messages, stream=True, **options):
        times.append(time.monotonic())
        tokens += getattr(chunk.choices[0], "token_ids", [])
        if len(tokens) == TOKENS_BEFORE_KILL:
            victim().kill()
    assert tokens == server.chat(messages, **options).choices[0].token_ids
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def failover(servers: Servers, rounds: int) -> None:
    single, pair = servers.single, servers.pair

    def busy() -> int:
        return max(range(2), key=lambda n: pair.metric("num_requests_running", engine=n))

    def on_pair(words: int, victim: Callable[[], psutil.Process]) -> float:
        restarts = pair.metric("worker_restarts_total")
        gap = longest_gap(pair, words, victim)
        eventually(lambda: pair.metric("worker_restarts_total") > restarts, 60)
        pair.await_replicas(2)
        return gap

    rows = []
    for words in PROMPT_WORDS:
        gaps = [
            (
                longest_gap(single, words, lambda: single.workers()[0]),
                on_pair(words, lambda: pair.workers(replica=busy())[0]),
                on_pair(words, lambda: pair.engine(replica=busy())),
            )
            for _ in range(rounds)
        ]
        restart, *moves = map(statistics.median, zip(*gaps, strict=True))
        for killed, gap in zip(("worker", "engine"), moves, strict=True):
            times = [against(1000 * restart), against(1000 * gap), against(gap / restart, most=0.1)]
            rows.append([str(words), killed, *times])
    header = ["Words in the prompt", "Killed", "One replica ms", "Two replicas ms", "Ratio"]
    print_table("The longest gap in a stream, against a worker's restart", header, rows)


def prefixes(servers: Servers, rounds: int) -> None:
    def hit_rate(urls: list[str], round: int) -> float:
        systems = [message("system", next(_seeds), SYSTEM_WORDS) for _ in range(SYSTEM_PROMPTS)]
        order = random.Random(round).sample(systems * USES, len(systems) * USES)
        bodies = [chat([system, message("user", next(_seeds), 4)], 4) for system in order]
        usages = [stream.usage for stream in stream_all(urls, bodies, CLIENTS)]
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        return cached / sum(usage["prompt_tokens"] for usage in usages)

    def by_replica() -> list[float]:
        return [servers.pair.metric("generation_tokens_total", engine=n) for n in range(2)]

    contenders = {
        "One replica": ([servers.single.url], None),
        "Two replicas": ([servers.pair.url], 0.95),
        "Two separate servers, in turn": ([servers.single.url, servers.other_single.url], None),
    }
    before = by_replica()
    rates = {
        name: statistics.median(hit_rate(urls, round) for round in range(rounds))
        for name, (urls, _) in contenders.items()
    }
    rows = [
        [name, against(100 * rates[name]), against(rates[name] / rates["One replica"], least=least)]
        for name, (_, least) in contenders.items()
    ]
    header = ["Routed to", "% of prompt tokens cached", "Over one"]
    print_table(f"{SYSTEM_PROMPTS} shared system prompts", header, rows)
    work = [after - earlier for after, earlier in zip(by_replica(), before, strict=True)]
    print(f"\nThe busier replica got {max(work) / sum(work):.0%} of the requests.")


def tiny_model(tokenizer: transformers.PreTrainedTokenizerBase) -> Path:
    """One narrow layer under a real vocabulary, since turning tokens into text is the work."""
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": len(tokenizer)}
    folder = models.checkpoint_of({"model_type": "llama", "max_position_embeddings": 256} | shape)
    tokenizer.save_pretrained(folder)
    return folder


def frontend(servers: Servers, rounds: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(servers.model)
    model, bodies = tiny_model(tokenizer), batch_of(STREAMS, STREAM_TOKENS)
    with LLM(model, speculative_config={"method": "none"}) as llm:
        params = SamplingParams(max_tokens=STREAM_TOKENS, temperature=0, ignore_eos=True)
        results = llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
    decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    expected = tokenizer.batch_decode([each.outputs[0].token_ids for each in results], **decoding)

    def is_whole(stream: Stream, text: str) -> bool:
        """The server drops a character that the last token leaves unfinished."""
        has_all = stream.usage["completion_tokens"] == STREAM_TOKENS
        return has_all and text in (stream.text, f"{stream.text}\ufffd")

    def open_at_once(streams: list[Stream]) -> int:
        first_end = min(stream.times[-1] for stream in streams)
        return sum(stream.times[0] < first_end for stream in streams)

    with on_two_cores(model, "--max-num-seqs", STREAMS, "--max-num-batched-tokens", 4096) as server:
        (worker,), runs = server.workers(), []
        for _ in range(rounds):
            worker.suspend()  # or the first streams would end before the last have opened
            runs.append(timed([server], bodies, worker.resume))
    lost = sum(STREAMS - sum(map(is_whole, run.streams, expected)) for run in runs)
    fewest = min(open_at_once(run.streams) for run in runs)
    rate = statistics.median(run.rate for run in runs)
    by_cpu = statistics.median(run.frontend_rate for run in runs)
    real = timed([servers.single], batch_of(BATCH))
    rows = [
        ["Streams that were getting tokens at once", against(fewest, least=STREAMS)],
        [f"Streams lost or changed, of {rounds * STREAMS}", against(lost, most=0)],
        ["Tokens a second, with the engine and the clients on the same cores", against(rate)],
        ["Tokens for each second of the frontend's CPU", against(by_cpu)],
        [f"Tokens a second of a real replica with a core, for {BATCH} streams", against(real.rate)],
        ["Such replicas that one core of frontend feeds", against(by_cpu / real.rate)],
        ["The same, from its share of a core beside one", against(real.frontend_rate / real.rate)],
    ]
    print_table("The frontend, on a tiny model", ["Measure", "Figure"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (scaling, failover, prefixes, frontend)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.SMOL)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each stream
    print(f"{options.model} on {describe_machine()}; medians of {options.rounds} rounds")
    with contextlib.ExitStack() as owned:
        servers = Servers(options.model, owned)
        for part in options.only:
            parts[part](servers, options.rounds)


if __name__ == "__main__":
    main()
