"""Speculative decoding beside plain decoding and beside llama.cpp's, taking turns."""

import argparse
import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from quantized import OPTIONS, Row
from serve_contenders import LlamaCpp, gguf_of
from speculation_prompts import OPEN, editing

from benchkit import PLAIN, against, describe_machine, print_table
from rankwise.comm.runtime.platform.cores import usable_cores
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._models.loaders.gguf import source_of
from testkit.models import SMOL

PARTS = ["edit", "chat", "llama.cpp", "batch", "cost", "cost-small"]
CONTROL = "control"  # plain against plain, which shows what the method can resolve
EDIT_TOKENS, CHAT_TOKENS, BRIEF_TOKENS = 160, 96, 40
CHATS = OPEN[:6]
# llama.cpp's longest draft, and the least probability of a drafted token.
PEER_DRAFTS = [(2, 0.0), (4, 0.0), (4, 0.5), (8, 0.75)]


class Turn(NamedTuple):
    """Decoding counts from when every request has its first token."""

    decoded: int
    seconds: float
    prompt_seconds: float = 0
    answers: list[list[int]] | None = None


class Engine:
    def __init__(self, llm: LLM) -> None:
        self._service, self._tokenizer = llm._service, llm.get_tokenizer()
        self.turn(OPEN[-1:], 8)

    def render(self, prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        options = {"add_generation_prompt": True, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def turn(self, prompts: Sequence[str], most: int, seed: int | None = None) -> Turn:
        """Greedy, unless it has a seed."""
        requests = [
            TokenizedRequest(
                self._tokenizer.encode(self.render(prompt), add_special_tokens=False),
                SamplingParams(
                    max_tokens=most,
                    temperature=0 if seed is None else 1,
                    seed=(seed or 0) * len(prompts) + index,
                ),
            )
            for index, prompt in enumerate(prompts)
        ]
        answers: list[list[int]] = [[] for _ in prompts]
        start = begun = end = time.perf_counter()
        decoded = 0
        for delta in self._service.stream(self._service.prepare(requests)):
            end, decoded = time.perf_counter(), decoded + 1
            if not answers[delta.index]:
                begun, decoded = end, 0
            answers[delta.index].append(delta.token)
        return Turn(decoded, end - begun, begun - start, answers)

    def drafted(self) -> tuple[int, int]:
        """All tokens so far, and those that were accepted."""
        drafts = self._service.engine_client.stats.drafts
        return drafts.tokens, sum(drafts.accepted)


def rate(turns: Iterable[Turn]) -> float:
    decoded, seconds, *_ = zip(*turns, strict=True)
    return float(sum(decoded) / sum(seconds))


def check_answers(turns: Iterable[Turn]) -> None:
    first, *others = (turn.answers for turn in turns if turn.answers)
    if any(other != first for other in others):
        raise SystemExit(f"Speculation changed an answer: {first} against {others}")


def in_turns(contenders: Sequence[Callable[[str], Turn]], prompts: list[str]) -> list[list[Turn]]:
    """Each contender's turn at each prompt. The order reverses from one prompt to the next."""
    turns: list[list[Turn]] = [[] for _ in contenders]
    for index, prompt in enumerate(prompts):
        for run, own in list(zip(contenders, turns, strict=True))[:: (-1) ** index]:
            own.append(run(prompt))
        check_answers(own[-1] for own in turns)
    return turns


def acceptance(engine: Engine, before: tuple[int, int]) -> str:
    drafted, accepted = (a - b for a, b in zip(engine.drafted(), before, strict=True))
    return f"{accepted:,} of {drafted:,}"


def row(title: str, ours: list[Turn], theirs: list[Turn], least: float, accepted: str) -> Row:
    rates = rate(ours), rate(theirs)
    return [title, *map(against, rates), against(rates[0] / rates[1], least=least), accepted]


def one_stream(engine: Engine, most: int) -> Callable[[str], Turn]:
    return lambda prompt: engine.turn([prompt], most)


def edit_rows(ngram: Engine, plain: Engine) -> list[Row]:
    before = ngram.drafted()
    turns = in_turns([one_stream(each, EDIT_TOKENS) for each in (ngram, plain)], editing())
    whole = [[Turn(x.decoded + 1, x.seconds + x.prompt_seconds) for x in own] for own in turns]
    rates = [rate(own) for own in whole]
    return [
        row("Editing and quoting: n-grams, against plain", *turns, 2.5, acceptance(ngram, before)),
        ["The same, with the prompts' time", *map(against, [*rates, rates[0] / rates[1]]), ""],
    ]


def tuned(peer: LlamaCpp, draft: Path, render: Callable[[str], str]) -> Callable[[str], Turn]:
    """With the settings that a trial on two of the prompts finds fastest."""

    def turn(prompt: str, settings: tuple[str, int, float], most: int = CHAT_TOKENS) -> Turn:
        return Turn(*peer.speculate(draft, render(prompt), most, *settings))

    @functools.cache
    def trial(settings: tuple[str, int, float]) -> float:
        return rate(turn(prompt, settings, BRIEF_TOKENS) for prompt in CHATS[:2])

    _, *best = max((("on", *each) for each in PEER_DRAFTS), key=trial)
    flash, longest, least = settings = max([("on", *best), ("off", *best)], key=trial)
    print(
        f"llama.cpp drafts up to {longest} tokens of probability {least} or more, with flash "
        f"attention {flash}. With no draft it decodes {peer.decode(1, flash):.3g} tokens a second."
    )
    return functools.partial(turn, settings=settings)


def chat_rows(draft: Engine, peers: dict[str, Callable[[str], Turn]]) -> list[Row]:
    before = draft.drafted()
    ours, *others = in_turns([one_stream(draft, CHAT_TOKENS), *peers.values()], CHATS)
    accepted, least = acceptance(draft, before), {"plain": 1.4, "llama.cpp": 1.2}
    return [
        row(f"Open chat, greedy: a draft model, against {name}", ours, own, least[name], accepted)
        for name, own in zip(peers, others, strict=True)
    ]


def close_row(
    title: str, engines: tuple[Engine, Engine], streams: int, is_sampled: bool, seconds: float
) -> Row:
    """The machine drifts by more than the margin, so brief turns go in ABBA order, then in BAAB."""
    before, end = engines[0].drafted(), time.monotonic() + seconds
    prompts, logs = itertools.cycle(OPEN), []
    turns: tuple[list[Turn], ...] = ([], [])
    while len(logs) < 4 or time.monotonic() < end:
        asked, seed = list(itertools.islice(prompts, streams)), len(logs) if is_sampled else None
        for side in (1, 0, 0, 1) if len(logs) % 2 else (0, 1, 1, 0):
            turns[side].append(engines[side].turn(asked, BRIEF_TOKENS, seed))
        ours, theirs = (own[-2:] for own in turns)
        check_answers(ours + theirs)
        logs.append(math.log(rate(ours) / rate(theirs)))
    ratio, error = math.exp(statistics.fmean(logs)), statistics.stdev(logs) / len(logs) ** 0.5
    figure = f"{ratio:.3f} ± {error:.3f} (≥ 0.98{'' if ratio >= 0.98 else ', MISSED'})"
    return [title, *(against(rate(own)) for own in turns), figure, acceptance(engines[0], before)]


def cost_rows(title: str, engines: tuple[Engine, Engine], seconds: float) -> list[Row]:
    return [
        close_row(f"Open chat, sampled, {load}: {title}", engines, streams, True, seconds)
        for load, streams in (("one stream", 1), ("16 requests", 16))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--type", default="Q8_0", help="of the model's GGUF file")
    parser.add_argument("--draft", default=SMOL, help="it is always in Q8_0")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="built natively in build/")
    parser.add_argument("--only", nargs="+", choices=[*PARTS, CONTROL], default=PARTS)
    parser.add_argument("--seconds", type=float, default=40, help="for each ratio that is near 1")
    options = parser.parse_args()
    only, seconds = set(options.only), options.seconds
    model, small = (
        gguf_of(options.llama_cpp, source_of(name).folder(), kind)
        for name, kind in ((options.model, options.type), (options.draft, "Q8_0"))
    )
    configs = {"plain": PLAIN, CONTROL: PLAIN, "ngram": {"method": "ngram"}}
    configs["draft"] = {"model": str(small)}
    print(f"{options.model} in {options.type}, with {options.draft}, on {describe_machine()}")

    rows = []
    with contextlib.ExitStack() as running:

        @functools.cache
        def engine(name: str, file: Path = model) -> Engine:
            llm = LLM(file, **OPTIONS | {"speculative_config": configs[name]})
            return Engine(running.enter_context(llm))

        if "edit" in only:
            rows += edit_rows(engine("ngram"), engine("plain"))
        peers = {"plain": one_stream(engine("plain"), CHAT_TOKENS)} if "chat" in only else {}
        if "llama.cpp" in only:
            peer = LlamaCpp(options.llama_cpp, model, usable_cores())
            peers["llama.cpp"] = tuned(peer, small, engine("draft").render)
        if peers:
            rows += chat_rows(engine("draft"), peers)
        if "batch" in only:
            title = "Open chat, greedy, 16 requests: a draft model, against plain"
            rows.append(close_row(title, (engine("draft"), engine("plain")), 16, False, seconds))
        if "cost" in only:
            pair = engine("ngram"), engine("plain")
            rows += cost_rows("n-grams, against plain", pair, seconds)
        if "cost-small" in only:  # where a step's fixed costs weigh most
            pair = engine("ngram", small), engine("plain", small)
            rows += cost_rows("n-grams, against plain, on the small model", pair, seconds)
        if CONTROL in only:
            pair = engine(CONTROL, small), engine("plain", small)
            rows += cost_rows("plain, against plain, on the small model", pair, seconds)
    header = ["Work", "Speculating", "Baseline", "Ratio", "Drafted tokens accepted"]
    print_table("Tokens a second. Rankwise gave the same ones in every turn.", header, rows)


if __name__ == "__main__":
    main()
