"""The kernels compile for real GPUs, just as a step launches them.

The tensors are on torch's meta device, so models have their true size, and any look at a value,
which on a GPU would make the host wait, is an error.
"""

import itertools
import os
from unittest import mock

import pytest
import torch

from rankwise.serve._kernels.ops import Storage
from rankwise.serve._models.families.gemma import GEMMA2
from rankwise.serve._models.families.gpt2 import GPT2
from rankwise.serve._models.families.granite import GRANITE_MOE
from rankwise.serve._models.families.llama import LLAMA
from rankwise.serve._models.families.mixtral import MIXTRAL
from rankwise.serve._models.families.olmo import OLMO2
from rankwise.serve._models.families.phi3 import PHI3
from rankwise.serve._models.families.qwen import QWEN3
from rankwise.serve._models.families.qwen_moe import QWEN2_MOE, QWEN3_MOE
from rankwise.serve._models.layers.decoder import Decoder
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._models.sharding import shards
from rankwise.serve._models.spec import ExpertsSpec, ModelSpec
from rankwise.serve._step import Chunk, LogitsConstraints, SamplingMetadata
from rankwise.serve._worker.sampling import SampleTask, ScoreTask
from testkit.gpus import gpu_worker

KERNELS = {"_look_up", "_normalise", "_rotate_and_cache", "_attend", "_merge", "_uniform"}
GROUPED_KERNELS = {"_group", "_multiply"}
# For one program, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}


def model(family, hidden, mlp, heads, kv_heads, head_size, vocab, **traits):
    spec = {"rope": {"rope_type": "default", "rope_theta": 5e5}, "tied_embeddings": False} | traits
    sizes = {"hidden_size": hidden, "mlp_size": mlp, "head_size": head_size, "vocab_size": vocab}
    common = {"layers": 2, "max_positions": 1024, "norm_epsilon": 1e-5}
    spec = ModelSpec(heads=heads, kv_heads=kv_heads, **spec, **sizes, **common)
    return ModelInfo(None, family, spec, "bfloat16")


GPT2_TRAITS = {"rope": None, "layer_norm": True, "gated_mlp": False, "mlp_bias": True}
GEMMA_TRAITS = {
    "activation": "gelu",
    "post_norms": True,
    "windows": (512, None),
    "embedding_multiplier": 60.0,
    "attention_cap": 50.0,
    "logit_cap": 30.0,
}
OLMO_TRAITS = {"pre_norms": False, "post_norms": True, "norms_across_heads": True}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 512,
    "factor": 2.0,
    "short_factor": [1.0] * 48,
    "long_factor": [2.0] * 48,
}


def experts(count, per_token, size, renormalises=True, shared_size=0):
    sizes = {"count": count, "per_token": per_token, "size": size, "shared_size": shared_size}
    return {"experts": ExpertsSpec(renormalises=renormalises, **sizes)}


MODELS = {
    "llama-8b": model(LLAMA, 4096, 14336, 32, 8, 128, 128256),
    "qwen3": model(QWEN3, 5120, 17408, 40, 8, 128, 151936, head_norms=True),
    "gpt2": model(GPT2, 768, 3072, 12, 12, 64, 50257, tied_embeddings=True, **GPT2_TRAITS),
    "odd": model(QWEN3, 90, 300, 9, 3, 38, 301, head_norms=True),
    "wide-heads": model(LLAMA, 3072, 9216, 12, 4, 256, 32000),
    "gemma2-9b": model(GEMMA2, 3584, 14336, 16, 8, 256, 256000, **GEMMA_TRAITS),
    "olmo2-7b": model(OLMO2, 4096, 11008, 32, 32, 128, 100352, **OLMO_TRAITS),
    "phi4-mini": model(PHI3, 3072, 8192, 24, 8, 128, 200064, rope=LONG_ROPE),
    "mixtral": model(MIXTRAL, 4096, 14336, 32, 8, 128, 32000, **experts(8, 2, 14336)),
    "qwen2-moe": model(
        QWEN2_MOE, 2048, 5632, 16, 16, 128, 151936, **experts(60, 4, 1408, False, 5632)
    ),
    "qwen3-235b": model(QWEN3_MOE, 4096, 12288, 64, 4, 128, 151936, **experts(128, 8, 1536)),
    "odd-experts": model(
        GRANITE_MOE, 90, 300, 9, 3, 10, 301, residual_multiplier=0.2, **experts(5, 3, 7)
    ),
}


def compile_steps(device, model, dtype, capability, rank):
    """For each step, the name and shared memory of every kernel that no earlier step launched."""
    import triton
    from triton.backends.compiler import GPUTarget

    from rankwise.serve._kernels.cuda.ops import CudaOps
    from rankwise.serve._worker.gpu_sampling import GpuSampler

    driver = mock.Mock()
    driver.get_current_device.return_value = capability  # Triton keeps its kernels by device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    launch, launched = triton.JITFunction.run, {}

    def only_compile(function, *args, grid, warmup, **kwargs):
        assert all(each.is_meta for each in args if isinstance(each, torch.Tensor))
        assert max(grid[1:], default=0) < 2**16
        kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        launched.setdefault(kernel.hash, (kernel.name, kernel.metadata.shared))

    def without_values(name, shape, cuts):
        return torch.empty(shape, device="meta")[cuts]

    with (
        mock.patch.object(triton.JITFunction, "run", only_compile),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch("rankwise.serve._worker.gpu_sampling.download", lambda tensor: tensor),
        mock.patch("rankwise.serve._models.loaders.weights._dummy", without_values),
    ):
        spec = model.spec
        slots = {"adapter_slots": 4 * bool(rank), "adapter_rank": rank}
        ops = CudaOps(
            Storage(dtype, dtype, 64, window_blocks=32, **slots), None, device, processors=132
        )
        decoder = Decoder(ops, spec, shards(spec, 1, 1)[0][0], Weights(model, True), 1024)
        for _ in range(spec.layers):
            decoder.load_layer()
        layers, logits = (
            ops.compile(forward, spec.hidden_size, 1024)
            for forward in (decoder.forward, decoder.logits)
        )
        sampler, counts = GpuSampler(spec.vocab_size, device), [0]
        sampling = SamplingMetadata(
            0.7, top_p=0.9, top_k=5, min_p=0.1, logprobs=2, logit_bias={1: 2.0}
        )
        tasks = itertools.cycle(
            [SampleTask(sampling, LogitsConstraints([1], [2], [3], b"\7"), 0), ScoreTask(1, 2)]
        )
        for lengths in [(2, 1), (1,), (1,) * 16, (512,), (1, 33, 1, 7)]:
            own = list(range(32))
            rows = layers([Chunk([0] * n, 64, own, window_blocks=own) for n in lengths], None)
            scores = logits((), rows[: len(lengths)])
            assert (scores.shape, scores.dtype) == ((len(lengths), spec.vocab_size), torch.float32)
            sampler.start(scores, list(itertools.islice(tasks, len(lengths))))
            counts.append(len(launched))
    return [list(launched.values())[a:b] for a, b in itertools.pairwise(counts)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache), gpu_worker("compiler") as run:
        yield run


# The last number is the adapters' rank, or 0 without them.
ALWAYS = [("llama-8b", "bfloat16", 80, 0), ("qwen3-235b", "bfloat16", 90, 16)]
OTHERS = [
    *itertools.product(["qwen3", "gpt2", "odd", "wide-heads"], ["float16"], [80, 86, 90], [0]),
    *itertools.product(["llama-8b", "odd", "wide-heads"], ["float32"], [86, 90], [0]),
    *itertools.product(["llama-8b"], ["bfloat16"], [86, 90, 100, 120], [0]),
    *itertools.product(["mixtral"], ["bfloat16"], [80, 86, 100, 120], [64]),
    ("qwen2-moe", "float16", 86, 0),
    ("qwen2-moe", "float32", 86, 256),
    ("odd-experts", "float16", 90, 1),
    ("gemma2-9b", "bfloat16", 86, 256),
    ("gemma2-9b", "float16", 90, 8),
    ("olmo2-7b", "float16", 80, 0),
    ("phi4-mini", "bfloat16", 86, 0),
]


@pytest.mark.parametrize(
    ("name", "dtype", "capability", "rank"),
    [*ALWAYS, *(pytest.param(*case, marks=pytest.mark.heavy) for case in OTHERS)],
)
def test_one_step_compiles_all_that_later_ones_launch(run, name, dtype, capability, rank):
    first, *later = run(compile_steps, MODELS[name], getattr(torch, dtype), capability, rank)
    mlp = {"_route", "_add_picks", *GROUPED_KERNELS} if MODELS[name].spec.experts else {"_activate"}
    assert {kernel for kernel, _ in first} == KERNELS | mlp | (GROUPED_KERNELS if rank else set())
    assert max(shared for _, shared in first) <= SHARED_KIB[capability] * 1024, first
    assert not any(later)
