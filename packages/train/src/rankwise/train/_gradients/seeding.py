"""Random numbers and thread counts that don't depend on where a microbatch is computed."""

import contextlib
import hashlib
import operator
import os
import random
import struct
from collections.abc import Callable, Iterable, Iterator

import numpy
import torch

from rankwise.train._errors import logger
from rankwise.train._worker import generators

_MANY_THREADS = 4

_chosen_threads: int | None = None


def enable_reproducibility(seed: int = 0, *, num_threads: int = 1) -> None:
    """Seeds torch, Python and NumPy, and makes torch use deterministic algorithms.

    It also fixes torch's thread count, here and for `accumulate_gradients`, since sums depend on
    it. Call it first, on every rank, with the same arguments.
    """
    global _chosen_threads
    seed, num_threads = as_integer("seed", seed), as_integer("num_threads", num_threads)
    if num_threads < 1:
        raise ValueError(f"num_threads must be at least 1, not {num_threads}")
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(num_threads)
    _chosen_threads = num_threads


def as_integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def fix_thread_count(may_warn: bool) -> None:
    """It is not set back, since clipping and the optimiser's step have sums too."""
    before, count = torch.get_num_threads(), _chosen_threads or 1
    if before == count:
        return
    torch.set_num_threads(count)
    if may_warn and _chosen_threads is None and before >= _MANY_THREADS:
        logger.warning(
            "accumulate_gradients has set torch's thread count from %d to 1, since the weights "
            "depend on it; choose another with enable_reproducibility(num_threads=...)",
            before,
        )


@contextlib.contextmanager
def seeded(seed: int, devices: Iterable[torch.device]) -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds the global generators for a microbatch, and restores them."""
    gpus = {device.index for device in devices if device.type == "cuda"}
    if torch.cuda.is_initialized():
        gpus.add(torch.cuda.current_device())
    on_gpus = [torch.cuda.default_generators[index] for index in sorted(gpus)]

    def seed_microbatch(index: int) -> None:
        # Three of them are the same Mersenne Twister, so each gets a seed of its own.
        digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=28).digest()
        for_cpu, for_gpus, for_python, for_numpy = struct.unpack("<QQQI", digest)
        torch.default_generator.manual_seed(for_cpu)
        for place, generator in enumerate(on_gpus):
            generator.manual_seed(for_gpus ^ place)
        random.seed(for_python)
        numpy.random.seed(for_numpy)

    sources = [*generators.global_sources(), *map(generators.of_torch, on_gpus)]
    saved = [(source, source.get_state()) for source in sources]
    try:
        yield seed_microbatch
    finally:
        for source, state in saved:
            source.set_state(state)
