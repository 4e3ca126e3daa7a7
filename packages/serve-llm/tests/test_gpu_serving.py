"""Whole models through the CUDA ops, under Triton's interpreter and on a GPU."""

import contextlib
import functools
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from rankwise import comm
from rankwise.comm.runtime.rendezvous.server import RendezvousServer
from rankwise.comm.runtime.threads import gather
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.cache_sizing import CacheSize
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._engine.summary import summary
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._step import Chunk, SamplingMetadata, Scoring, Step
from rankwise.serve._step_delta import StepEncoder
from rankwise.serve._worker.settings import WorkerContext
from rankwise.serve._worker.worker import Worker
from testkit import pretend
from testkit.gpus import HEAVY_PLACES, PLACES, environment, gpu_worker
from testkit.models import (
    FAMILIES,
    MIXTURES,
    MORE_DENSE,
    random_tokens,
    reference_logits,
    tiny_checkpoint,
)
from testkit.quantized import MIXED, logits_of, mixed_reference

PROMPT = random_tokens(45)  # past one block, and past every family's window
# In nats, against transformers in float32.
TOLERANCE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.3}
GREEDY = SamplingMetadata(logprobs=0)

pytestmark = pytest.mark.timeout(600)  # on a GPU, Triton compiles for each model


@pytest.fixture(scope="module", params=PLACES)
def run(request):
    with gpu_worker(request.param) as run:
        yield run


def plan_for(place, model, **options):
    options = EngineOptions(device="cuda", max_num_seqs=1, **options)
    with environment(place):
        return make_plan(options, read_model(source_of(str(model)), trust_remote_code=True)[0])


def load(plan, graphs, rendezvous=None):
    """On a GPU the stage decides on graphs. Under the interpreter they are stood in for."""
    from rankwise.serve._worker.gpu_model_runner import GpuModelRunner

    worker, (shards,) = Worker(), plan.stages
    context = WorkerContext(shards, rendezvous.rank if rendezvous else 0, rendezvous, 0, 2)
    worker.begin(plan.settings, context, blocks=3, window_blocks=4)
    for _ in shards[0].layers:
        worker.load_layer()
    with contextlib.ExitStack() as stack:
        if plan.settings.device == "interpreter":
            stack.enter_context(
                mock.patch.object(GpuModelRunner, "_uses_graphs", return_value=graphs)
            )
        worker.finish()
    assert (type(worker._layers).__name__ == "GraphedProgram") == graphs
    return worker


def generate(worker, prompt, count):
    """The prompt and its continuation, and the logprobs of all but the first token."""
    chunk = functools.partial(Chunk, blocks=[2, 1], sampling=GREEDY, window_blocks=[3, 0])
    steps = StepEncoder()
    first = chunk(prompt, 0, scoring=Scoring(prompt[1:], 0))
    samples = worker.step(steps.encode(Step([first]))).samples
    for position in range(len(prompt), len(prompt) + count - 1):
        samples += worker.step(steps.encode(Step([chunk([samples[-1].token], position)]))).samples
    return [prompt[0], *(s.token for s in samples)], [s.logprobs[0][1] for s in samples]


def assert_as_in_transformers(model, tokens, logprobs, generated, tolerance):
    """Each logprob is right, and each generated token is the likeliest, up to a near tie."""
    expected = reference_logits(model, tokens[:-1]).log_softmax(1)
    theirs = expected[range(len(expected)), tokens[1:]]
    assert logprobs == pytest.approx(theirs.tolist(), abs=tolerance)
    assert (expected.amax(1) - theirs)[-generated:].max() <= 2 * tolerance


def check_model(run, model, dtype, graphs):
    plan = plan_for(run.place, model, dtype=dtype, enforce_eager=not graphs)
    tokens, logprobs = run(lambda _: generate(load(plan, graphs), PROMPT, 2))
    assert tokens[:-2] == PROMPT
    assert_as_in_transformers(model, tokens, logprobs, 2, TOLERANCE[dtype])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_as_in_transformers(run, family):
    check_model(run, tiny_checkpoint(family, num_hidden_layers=1), "float16", graphs=False)


@pytest.mark.parametrize(
    ("run", "dtype"),
    [
        *(pytest.param("gpu", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCE),
        *(pytest.param("interpreter", d, marks=pytest.mark.heavy) for d in ("float32", "float16")),
    ],
    indirect=["run"],
    scope="module",
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_with_graphs(run, family, dtype):
    check_model(run, tiny_checkpoint(family), dtype, graphs=True)


@pytest.mark.parametrize(
    ("run", "dtype"),
    [
        *(pytest.param("gpu", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCE),
        pytest.param("interpreter", "float16", marks=pytest.mark.heavy),
    ],
    indirect=["run"],
    scope="module",
)
@pytest.mark.parametrize("family", MORE_DENSE)
def test_each_further_dense_family_generates_with_graphs(run, family, dtype):
    check_model(run, tiny_checkpoint(family), dtype, graphs=True)


@pytest.mark.parametrize("run", HEAVY_PLACES, indirect=True, scope="module")
@pytest.mark.parametrize("family", MIXTURES)
def test_each_mixture_generates_with_graphs(run, family):
    """In float32: rounding to 16 bits may turn a near tie to another expert."""
    check_model(run, tiny_checkpoint(family, num_hidden_layers=2), "float32", graphs=True)


@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe"])
def test_graphs_replay_with_weights_that_were_swapped_in(run, family, tmp_path):
    old = tiny_checkpoint(family, num_hidden_layers=1)
    new = shutil.copytree(old, tmp_path / "new")
    weights = {name: x.flip(0) * 1.1 for name, x in load_file(old / "model.safetensors").items()}
    save_file(weights, new / "model.safetensors")
    plan = plan_for(run.place, old, dtype="float32")

    def body(_):
        worker = load(plan, graphs=True)
        source, reloads = worker._decoder._weights, worker._decoder.reloads
        named = {source.short_name(name): x for name, x in weights.items()}
        parts = source.parts_of(each for reload in reloads for each in reload.slices)
        source.pushed = {
            each: named[part.name][tuple(slice(*span) for span in part.box)]
            for each, part in parts.items()
        }
        for reload in reloads:
            reload.run()
        return generate(worker, PROMPT[:5], 3)

    assert_as_in_transformers(new, *run(body), 3, TOLERANCE["float32"])


@pytest.mark.gpu
@pytest.mark.parametrize("run", ["gpu"], indirect=True)
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_a_step_waits_for_the_gpu_once(run, family, graphs):
    plan = plan_for("gpu", tiny_checkpoint(family), enforce_eager=not graphs, enable_lora=True)

    def body(_):
        worker, wait = load(plan, graphs), torch.cuda.Stream.synchronize
        sampling = SamplingMetadata(
            0.8, top_p=0.9, top_k=7, min_p=0.01, logprobs=3, logit_bias={5: 1.0}
        )

        def allowed_wait(stream):
            waits.append(stream)
            torch.cuda.set_sync_debug_mode("default")
            wait(stream)

        for chunk in (
            Chunk(PROMPT, 0, [2, 1], sampling, adapter=0),
            Chunk([7], len(PROMPT), [2, 1], sampling, adapter=0),
        ):
            waits = []
            torch.cuda.set_sync_debug_mode("error")
            try:
                with mock.patch.object(torch.cuda.Stream, "synchronize", allowed_wait):
                    assert worker.compute(Step([chunk])).samples[0].token is not None
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert len(waits) == 1

    run(body)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "deals_experts"), [("llama", False), ("qwen2_moe", False), ("olmoe", True)]
)
def test_a_tensor_group_sums_and_gathers_through_the_nccl_communicator(family, deals_experts):
    """Over the doubles of NCCL and of CUDA's streams, which only an ordered step gets right."""
    model = tiny_checkpoint(family, num_hidden_layers=2)
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": deals_experts}
    plan = plan_for("interpreter", model, enforce_eager=True, **layout)

    def body(rendezvous):
        pretend.gpus_for_good(2)
        torch.cuda.set_device(rendezvous.rank)
        worker = load(plan, graphs=False, rendezvous=rendezvous)
        assert worker._group.backend == "nccl"
        chunks = [Chunk(PROMPT[:-1], 0, [2, 1], scoring=Scoring(PROMPT[1:], 0))]
        return [sample.logprobs[0][1] for sample in worker.compute(Step(chunks)).samples]

    with environment("interpreter"), comm.WorkerGroup(2, launcher="mp") as group:
        server = RendezvousServer([worker.place for worker in group.workers])
        calls = zip(group.workers, server.new_group(2), strict=True)
        logprobs, _ = gather([worker.execute_async(body, own) for worker, own in calls])
    expected = reference_logits(model, PROMPT[:-1]).log_softmax(1)[range(len(logprobs)), PROMPT[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE["float32"])


def generate_from_plan(_device, plan):
    return generate(load(plan, graphs=False), PROMPT, 2)


def test_quantised_weights_are_dequantised_and_the_log_says_so(run):
    plan = plan_for(run.place, MIXED, enforce_eager=True)
    assert "weights Q4_K_M dequantised to float16" in summary(plan, CacheSize(1), ["Triton"])
    tokens, logprobs = run(generate_from_plan, plan)
    expected = logits_of(mixed_reference(), tokens[:-1]).log_softmax(1)
    theirs = expected[range(len(expected)), tokens[1:]].tolist()
    assert logprobs == pytest.approx(theirs, abs=TOLERANCE["float16"])
