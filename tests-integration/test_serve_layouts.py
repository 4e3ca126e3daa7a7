"""The layout matrix: every way to run a model answers as a plain `-tp 2` server does."""

import functools
import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from rankwise.comm.runtime.platform.gpus import local_gpu_ids
from rankwise.serve._step import SamplingMetadata
from rankwise.serve._worker.sampling import uniform_noise
from testkit.clusters import add_node, ray_cluster
from testkit.gpus import environment
from testkit.models import SMOL, tiny_checkpoint
from testkit.servers import serving

# In nats: how near a tie must be for a token to differ.
TOLERANCE = {"float16": 0.02, "bfloat16": 0.2}
GPU_TOLERANCE = 0.1  # there activations are float16 too
TINY = {"num_hidden_layers": 2}
PROMPT, SEED = "Hello, my name is", 33


class Row(NamedTuple):
    tp: int
    pp: int
    eager: bool
    chunked: bool
    launcher: str = "mp"
    model: str = SMOL
    joined: bool = False
    device: str = "cpu"

    def __str__(self):
        traits = [name for name in ("eager", "chunked", "joined") if getattr(self, name)]
        return "-".join([f"{self.tp}x{self.pp}", *traits, self.launcher, self.model[-9:]])

    def start(self, dtype, **options):
        is_remote = self.model == "internlm2"
        flags = ["-tp", self.tp, "-pp", self.pp, "--dtype", dtype, "--max-model-len", 512]
        flags += ["--distributed-executor-backend", self.launcher, "--device", self.device]
        flags += ["--enforce-eager"] * self.eager + ["--trust-remote-code"] * is_remote
        flags += ["--disable-frontend-multiprocessing"] * self.joined
        if self.chunked:  # in chunks that these short prompts overflow
            flags += ["--enable-chunked-prefill", "--max-num-batched-tokens", 4]
        else:
            flags += ["--no-enable-chunked-prefill"]
        model = self.model if self.model == SMOL else tiny_checkpoint(self.model, **TINY)
        return serving(model, *flags, **options)


SHAPES = [
    (2, 2, False, True),
    (2, 2, True, False),
    (1, 3, False, False),
    (1, 4, False, True),
    (1, 4, True, False),
]
INTERNLM2 = Row(2, 2, True, True, "ray", "internlm2")
ROWS = [*(Row(*shape, launcher) for shape in SHAPES for launcher in ("mp", "ray")), INTERNLM2]
JOINED = [Row(*SHAPES[0], launcher, joined=True) for launcher in ("mp", "ray")]


def rows(all_rows, always):
    return [
        pytest.param(row, id=str(row), marks=() if row in always else pytest.mark.heavy)
        for row in all_rows
    ]


class Choice(NamedTuple):
    text: str
    finish_reason: str
    tokens: list[str]
    logprobs: list[float]
    # What the chosen tokens were picked by: their logprobs, plus the noise if they were sampled.
    scores: list[float]


def survey(server):
    """The model list, and for each kind of request its choices and its usage."""

    def tokenize(text):
        return server.post("/tokenize", {"prompt": text, "add_special_tokens": False}).json()[
            "tokens"
        ]

    def noise(token, position):
        if len(ids := tokenize(token)) != 1:
            return np.nan
        uniform = uniform_noise(SamplingMetadata(seed=SEED), position, ids[0] + 1)[-1]
        return -np.log(-np.log1p(-uniform))

    def ask(prompt, **options):
        answer = server.complete(prompt, max_tokens=5, logprobs=0, **options)
        chunks = list(answer) if options.get("stream") else [answer]
        pieces = [piece for chunk in chunks for piece in chunk.choices]
        choices = []
        for index in sorted({piece.index for piece in pieces}):
            own = [piece for piece in pieces if piece.index == index]
            tokens = [token for piece in own for token in piece.logprobs.tokens]
            scores = logprobs = [x for piece in own for x in piece.logprobs.token_logprobs]
            if "seed" in options:
                places = enumerate(tokens, start=len(tokenize(PROMPT)))
                scores = [x + noise(t, p) for x, (p, t) in zip(logprobs, places, strict=True)]
            text = "".join(piece.text for piece in own)
            choices.append(Choice(text, own[-1].finish_reason, tokens, logprobs, scores))
        return choices, chunks[-1].usage

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return [(card.id, card.root) for card in server.client.models.list()], {
        "text": ask(PROMPT, temperature=0),
        "token ids": ask([0] * 5, temperature=0),
        "seeded": ask(PROMPT, seed=SEED),
        "list": ask([PROMPT, PROMPT], temperature=0),
        "seeded list": ask([PROMPT, PROMPT], seed=SEED),
        "streamed list": ask([PROMPT, PROMPT], temperature=0, **streamed),
    }


@functools.cache
def baseline(model, eager, chunked, device, dtype):
    with Row(2, 1, eager, chunked, "mp", model, device=device).start(dtype) as server:
        return survey(server)


def assert_equal_up_to_a_near_tie(ours, theirs, tolerance):
    """Returns whether they are equal throughout."""
    for step, (one, other) in enumerate(zip(ours.tokens, theirs.tokens, strict=True)):
        if one != other:
            assert ours.scores[step] == pytest.approx(theirs.scores[step], abs=tolerance)
            return False
    assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
    return True


def compare_with_baselines(row, models, answers):
    on_cpu = row.device == "cpu"
    for dtype, tolerance in (TOLERANCE if on_cpu else {"float16": GPU_TOLERANCE}).items():
        their_models, their_answers = baseline(row.model, row.eager, row.chunked, row.device, dtype)
        assert models == their_models
        for kind, (choices, usage) in answers.items():
            their_choices, their_usage = their_answers[kind]
            if on_cpu and dtype == "float16" and not row.eager:
                assert [choice[:4] for choice in choices] == [
                    choice[:4] for choice in their_choices
                ]
            pairs = zip(choices, their_choices, strict=True)
            agreements = [assert_equal_up_to_a_near_tie(*pair, tolerance) for pair in pairs]
            assert usage == their_usage or not all(agreements)


@pytest.mark.parametrize("row", rows(ROWS + JOINED, always=[]))
def test_on_one_machine(row):
    with row.start("float16") as server:
        found = survey(server)
        if row.launcher == "mp":  # a worker's parent is its supervisor, whose parent is the engine
            assert (server.workers()[0].parent().ppid() == server.program.pid) == row.joined
    compare_with_baselines(row, *found)


def check_on_two_nodes(row, cluster):
    raylets = {node.all_processes["raylet"][0].process.pid for node in cluster.worker_nodes}
    with row.start("float16", env=os.environ | {"RAY_ADDRESS": cluster.address}) as server:
        found = survey(server)
        parents = [worker.ppid() for worker in server.workers()]
    assert set(parents) == raylets  # both nodes, and not the head
    for first in range(0, len(parents), row.tp):
        assert len(set(parents[first : first + row.tp])) == 1
    compare_with_baselines(row, *found)


RAY_ROWS = [row for row in ROWS + JOINED if row.launcher == "ray"]
HEAD = {"num_cpus": 0, "num_gpus": 0}


class TestOnTwoNodes:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with ray_cluster(HEAD, {"num_cpus": 2}, {"num_cpus": 2}) as cluster:
            yield cluster

    @pytest.mark.parametrize("row", rows(RAY_ROWS, always=[]))
    def test_layout(self, row, cluster):
        check_on_two_nodes(row, cluster)


def on_gpus(all_rows):
    """Each on four GPUs, and one also with a tiny model under Triton's interpreter."""
    on_gpus = [pytest.mark.multi_gpu(count=4), pytest.mark.timeout(900)]
    cases = [(row, "gpu", on_gpus) for row in all_rows]
    tiny = all_rows[1]._replace(model="llama")
    cases.append((tiny, "interpreter", [pytest.mark.heavy, pytest.mark.timeout(900)]))
    return [
        pytest.param(row._replace(device="cuda"), place, id=f"{row}-{place}", marks=marks)
        for row, place, marks in cases
    ]


@pytest.mark.parametrize(("row", "place"), on_gpus([r for r in ROWS if r.launcher == "mp"]))
def test_on_four_gpus(row, place):
    with environment(place):
        with row.start("float16") as server:
            found = survey(server)
            assert "through host memory" not in server.log
        compare_with_baselines(row, *found)


@pytest.mark.parametrize(("row", "place"), on_gpus([r for r in ROWS if r.launcher == "ray"]))
def test_on_two_nodes_with_two_gpus_each(row, place):
    ids = local_gpu_ids() if place == "gpu" else ["0", "1", "2", "3"]
    with environment(place), ray_cluster(HEAD) as cluster:
        for own in (ids[:2], ids[2:4]):
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(own)):
                add_node(cluster, num_cpus=2, num_gpus=2)
        check_on_two_nodes(row, cluster)
