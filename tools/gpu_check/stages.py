"""What is checked, from the smallest thing to the largest, and how long each may take."""

from collections.abc import Sequence
from dataclasses import dataclass

# Beyond its usual time. Small enough that the stages after two hangs still get theirs.
_PATIENCE_SECONDS = 90

_INTERPRETER = "Triton's interpreter, not the compiled kernels"
_DOUBLES = "doubles of CUDA and NCCL, not the real ones"
_COMM, _SERVE = "packages/core-comm/tests", "packages/serve-llm/tests"
_TRAIN = "packages/train/tests/test_executor.py"
_KERNELS, _SERVING = f"{_SERVE}/test_gpu_kernels.py", f"{_SERVE}/test_gpu_serving.py"
_BENCHMARK = "tools/bench/gpu.py"
_DOCTOR = ("-c", "from rankwise._cli import main; main()", "doctor")

Arguments = Sequence[str]  # Python's


@dataclass(frozen=True)
class Stage:
    name: str
    usual_seconds: float  # an estimate
    on_gpu: Arguments
    rehearsal: Arguments | None = None
    stand_in: str = ""  # what a rehearsal runs on, if that is not the real thing
    gpus: int = 1
    has_figures: bool = False  # on its standard output


def _pytest(marks: str, names: str, *files: str) -> Arguments:
    options = ["--all", "--quiet", "--tb=short", "--capture=no", "-rfEs", "-ppytest_timeout"]
    return ("-m", "pytest", *options, "-pno:cacheprovider", "-m", marks, "-k", names, *files)


def _on_gpu(names: str, *files: str) -> Arguments:
    return _pytest("gpu", names, *files)


def _off_gpu(names: str, *files: str) -> Arguments:
    return _pytest("not gpu and not multi_gpu", names, *files)


def _both(name: str, seconds: float, stand_in: str, names: str, *files: str) -> Stage:
    """For tests that have a form for a GPU and one for a machine without."""
    return Stage(name, seconds, _on_gpu(names, *files), _off_gpu(names, *files), stand_in)


def _benchmark(part: str, seconds: float, gpus: int) -> Stage:
    common = (_BENCHMARK, "--only", part, "--rounds", "1", "--without-vllm")
    stand_in = "a tiny shape on the CPU, so its figures mean nothing"
    rehearsal = (*common, "--rehearse")
    return Stage(f"benchmark: {part}", seconds, common, rehearsal, stand_in, gpus, True)


def _training(name: str, strategy: str) -> Stage:
    on_gpu = _on_gpu(f"test_gpus_train and {strategy}", _TRAIN)
    rehearsal = _off_gpu(f"test_cpus_train and {strategy}", _TRAIN)
    return Stage(name, 25, on_gpu, rehearsal, "CPUs, not NCCL")


_COLLECTIVES = "nccl and (uneven_splits or keep_their_order or same_bits or half_types or overlap)"
_GRAPHS = "test_collectives_run or test_tensors_of_any_shape or test_methods_run"

STAGES = [
    Stage("doctor", 8, _DOCTOR, _DOCTOR, has_figures=True),
    _both("kernel: embedding", 10, _INTERPRETER, "test_embedding", _KERNELS),
    _both("kernel: linear layers", 12, _INTERPRETER, "test_linear or test_logits", _KERNELS),
    _both("kernel: norms", 12, _INTERPRETER, "test_norms and 4100", _KERNELS),
    _both("kernel: attention", 25, _INTERPRETER, "every_window and case4-150", _KERNELS),
    _both(
        "kernel: experts and adapters",
        12,
        _INTERPRETER,
        "test_a_graph_follows_new_routes",
        _KERNELS,
    ),
    _both(
        "kernel: sampling",
        12,
        _INTERPRETER,
        "test_every_option or test_the_noise and not 151936",
        f"{_SERVE}/test_gpu_sampling.py",
    ),
    _both("tiny model, CUDA graphs off", 20, _INTERPRETER, "in_transformers and llama", _SERVING),
    _both(
        "tiny model, CUDA graphs on",
        25,
        f"{_INTERPRETER}, and a double of CUDA graphs",
        "with_graphs and llama and float16 or waits_for_the_gpu and llama",
        _SERVING,
    ),
    _both("NCCL: collectives", 25, _DOUBLES, _COLLECTIVES, f"{_COMM}/test_conformance.py"),
    Stage(
        "NCCL: capture, a death, and host memory",
        20,
        _on_gpu("test_", f"{_COMM}/test_gpu_workers.py", f"{_COMM}/test_streams.py"),
    ),
    _both("compiled graphs", 20, _DOUBLES, _GRAPHS, "packages/dag/tests/test_gpu_graphs.py"),
    _training("DDP", "ddp"),
    _training("FSDP2", "fsdp"),
    Stage(
        "layouts of several ranks",
        45,
        _on_gpu("2-2-False or 2-1-False", f"{_SERVE}/test_gpu_engine.py"),
        _off_gpu("2-2-False", f"{_SERVE}/test_gpu_engine.py"),
        _INTERPRETER,
    ),
    _benchmark("serve", 80, gpus=1),
    _benchmark("allreduce", 15, gpus=2),
]


def why_not(stage: Stage, gpus: int, is_rehearsal: bool) -> str | None:
    if is_rehearsal:
        return "needs a GPU" if stage.rehearsal is None else None
    if gpus < stage.gpus:
        return f"needs {stage.gpus} GPU(s), and torch sees {gpus}"
    return None


def seconds_for(stage: Stage, later: Sequence[Stage], left: float) -> float:
    """Its deadline, which leaves the later stages their usual times if it can."""
    spare = left - stage.usual_seconds - sum(each.usual_seconds for each in later)
    return min(left, stage.usual_seconds + max(0, min(_PATIENCE_SECONDS, spare)))
