"""The native kernels of other CPUs: ARM's under QEMU, and AVX-512's through SIMDe.

No Python runs there. Each replay of a tape is written to a file, with its buffers, for `replay.c`.
"""

import contextlib
import functools
import runpy
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from rankwise.serve._kernels import _native
from rankwise.serve._kernels.cpu import ops as native_ops
from rankwise.serve._kernels.cpu.adapters import PackedAdapters
from rankwise.serve._kernels.cpu.ops import NativeOps

HERE = Path(__file__).parent
NATIVE = HERE.parents[2] / "packages/serve-llm/native"
PACKAGES = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross libsimde-dev"
# Each one's instruction set, and the CPU that QEMU is told to be. QEMU's Haswell has no AVX-512.
CPUS = {
    "neon": ("neon", "neoverse-n1"),
    "arm-portable": ("portable", "cortex-a72"),
    "avx512": ("avx512", "Haswell"),
    "avx512_vnni": ("avx512_vnni", "Haswell"),
}
_ARM_COMPILER = "aarch64-linux-gnu-gcc"
_ALIGNMENT, _CHUNK_BYTES = 128, 28
_scratch = tempfile.TemporaryDirectory(prefix="rankwise-emulation-")


def is_installed():
    programs = (_ARM_COMPILER, "qemu-aarch64", "qemu-x86_64")
    return all(map(shutil.which, programs)) and Path("/usr/include/simde").exists()


@functools.cache
def _build(kernels):
    flags = runpy.run_path(NATIVE.parent / "build_native.py")["FLAGS"]
    flags = [*(flag for flag in flags if flag != "-shared"), "-static", f"-I{NATIVE}"]
    if kernels == "arm":
        command = [_ARM_COMPILER, *flags]
        sources = ["cpus.c", "isa_neon.c", "isa_portable.c"]
    else:
        command = ["cc", *flags, "-O1", "-march=haswell", "-Wno-psabi", f"-I{HERE}/simde_shim"]
        command.append(f"-DEMULATED_KERNELS={kernels}_kernels")
        sources = [f"isa_{kernels}.c"]
    files, program = [NATIVE / name for name in ("pool.c", *sources)], Path(_scratch.name, kernels)
    subprocess.run([*command, HERE / "replay.c", *files, "-o", program, "-lm"], check=True)
    return program


def command_for(cpu):
    instruction_set, model = CPUS[cpu]
    if model == "Haswell":
        program = _build(instruction_set)
        return ["qemu-x86_64", "-cpu", model, program, instruction_set]
    return ["qemu-aarch64", "-cpu", model, _build("arm"), instruction_set]


class EmulatedOps(NativeOps):
    def __init__(self, storage, cpu):
        super().__init__(storage, None, threads=2)
        self._command = command_for(cpu)
        self._tables = []  # the tensors that hold addresses

    def compile(self, forward, width, max_rows):
        def as_table(structs, as_tensor=native_ops.as_tensor):
            self._tables.append(as_tensor(structs))
            return self._tables[-1]

        with mock.patch.object(native_ops, "as_tensor", as_table):
            program, kept = super().compile(forward, width, max_rows), self._tape._kept
        adapters = [each for each in kept if isinstance(each, PackedAdapters)]
        self._tables += [each.table for each in adapters]

        def run(*arguments):
            fields = [x for each in adapters for slot in each._memory.values() for x in slot]
            tensors = [x for x in (*kept, *fields) if isinstance(x, torch.Tensor)]
            with mock.patch.object(_native, "run", functools.partial(self._replay, tensors)):
                return program(*arguments)

        return run

    def _replay(self, tensors, _machine, ops, batch, _allreduce):
        image, regions, moved = bytearray(_ALIGNMENT), [], {}

        def append(data):
            image.extend(bytes(-len(image) % _ALIGNMENT))
            start = len(image)
            image.extend(data)
            return start

        # A view comes after the tensor that holds it.
        for tensor in sorted(tensors, key=lambda x: (x.data_ptr(), -x.nbytes)):
            address = tensor.data_ptr()
            if not regions or address + tensor.nbytes > regions[-1][0].data_ptr() + regions[-1][2]:
                data = tensor.view(-1).view(torch.uint8)
                regions.append((data, append(data.numpy().tobytes()), tensor.nbytes))
            moved[address] = regions[-1][1] + address - regions[-1][0].data_ptr()
        moved.pop(0, None)  # an empty tensor's
        rows, tokens, chunks, blocks = batch
        first_op, pointers = append(ops), [24, 48, 56, 64]  # the header's own
        tables = {moved[x.data_ptr()]: x.nbytes for x in self._tables if x.data_ptr() in moved}
        for start, size in [(first_op, len(ops)), *tables.items()]:
            for at in range(start, start + size, 8):
                if (address := struct.unpack_from("q", image, at)[0]) in moved:
                    struct.pack_into("q", image, at, moved[address])
                    pointers.append(at)
        table = append(struct.pack(f"{len(pointers)}q", *pointers))
        header = (len(pointers), len(ops) // _native.OP_BYTES, table, first_op, rows)
        header += (len(chunks) // _CHUNK_BYTES, *map(append, (tokens, blocks, chunks)))
        struct.pack_into("9q", image, 0, *header)
        with tempfile.NamedTemporaryFile(dir=_scratch.name) as file:
            Path(file.name).write_bytes(image)
            done = subprocess.run([*self._command, file.name], capture_output=True, timeout=300)
            assert done.returncode == 0, done.stderr.decode()
            result = torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)
        for data, start, size in regions:
            if start not in tables:
                data.copy_(result[start : start + size])


@contextlib.contextmanager
def workers_on(cpu):
    """Workers that begin in this process, inside this block, run that CPU's kernels."""
    target = "rankwise.serve._worker.model_runner.NativeOps"
    with mock.patch(target, lambda storage, *_: EmulatedOps(storage, cpu)):
        yield
