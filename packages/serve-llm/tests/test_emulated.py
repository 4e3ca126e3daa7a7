"""The kernels of other CPUs give the bits that this one's do. `tools/emulate` runs this file."""

import subprocess

import pytest
import torch

from rankwise.serve._kernels.cpu.ops import NativeOps
from rankwise.serve._kernels.ops import Storage
from testkit import emulation
from testkit.layers import ADAPTED_CHUNKS, adapted_mlp, randn
from testkit.layouts import lone_logits
from testkit.models import random_tokens, tiny_checkpoint
from testkit.quantized import DATA, KINDS, MIXED, WIDTH, random_weight

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not emulation.is_installed(), reason=f"needs {emulation.PACKAGES}"),
]
MODELS = {
    "every GGUF type": lambda: (MIXED, {}),
    "awq": lambda: (DATA / "awq", {}),
    "q8_0 at load": lambda: (tiny_checkpoint("llama"), {"quantization": "q8_0"}),
    "float16": lambda: (tiny_checkpoint("qwen3"), {"dtype": "float16"}),
    "bfloat16": lambda: (tiny_checkpoint("qwen2"), {"dtype": "bfloat16"}),
    "float32": lambda: (tiny_checkpoint("gpt2"), {}),
    "experts in q8_0": lambda: (tiny_checkpoint("qwen2_moe"), {"quantization": "q8_0"}),
    "norms across heads": lambda: (tiny_checkpoint("olmoe"), {"dtype": "float16"}),
    "soft caps": lambda: (tiny_checkpoint("gemma2"), {}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("cpu", emulation.CPUS)
def test_whole_models(cpu, name):
    (model, options), tokens = MODELS[name](), random_tokens(36)
    options |= {"max_num_batched_tokens": 64}
    with emulation.workers_on(cpu):
        found = lone_logits(model, tokens, chunk=35, **options)
    assert torch.equal(found, lone_logits(model, tokens, **options))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cpu", emulation.CPUS)
def test_every_code_of_every_format(cpu, kind):
    def products(ops):
        matrix = ops.matrix(random_weight(kind, 70)[0], randn(70))
        x = torch.cat([randn(6, WIDTH), torch.tensor([[1.0], [-1.0]]).repeat(1, WIDTH)])
        return ops.compile(lambda x: ops.linear(x, matrix), WIDTH, 8)((), x)

    storage = Storage(torch.float32, torch.float32, 1)
    expected = products(NativeOps(storage, None, 1, "portable"))
    assert expected.all()
    assert torch.equal(products(emulation.EmulatedOps(storage, cpu)), expected)


@pytest.mark.parametrize("cpu", emulation.CPUS)
def test_adapters(cpu):
    def outputs(ops):
        x = randn(sum(len(chunk.tokens) for chunk in ADAPTED_CHUNKS), 50)
        return ops.compile(adapted_mlp(50, 90)(ops), 50, len(x))(ADAPTED_CHUNKS, x)

    storage = Storage(torch.float16, torch.float16, 1, adapter_slots=3, adapter_rank=40)
    assert torch.equal(
        outputs(emulation.EmulatedOps(storage, cpu)), outputs(NativeOps(storage, None, 1))
    )


def test_an_arm_core_without_dot_products_is_not_given_the_neon_kernels(tmp_path):
    (image := tmp_path / "image").write_bytes(bytes(128))
    command = [*emulation.command_for("arm-portable")[:-1], "neon", image]
    assert "can't run neon" in subprocess.run(command, capture_output=True, text=True).stderr
