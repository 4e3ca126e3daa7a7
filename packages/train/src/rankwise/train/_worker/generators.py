"""The random number generators of torch, NumPy and Python, behind one interface."""

import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch

from rankwise.comm.runtime.tensors import bytes_as_tensor


class RandomSource(NamedTuple):
    get_state: Callable[[], Any]  # in a form that can be compared and sent
    set_state: Callable[[Any], object]
    seed: Callable[[int], object] | None = None
    initial_seed: Callable[[], int] | None = None


def of_torch(generator: torch.Generator) -> RandomSource:
    return RandomSource(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(bytes_as_tensor(state)),
        generator.manual_seed,
        generator.initial_seed,
    )


def of_numpy(generator: Any) -> RandomSource:
    """A RandomState, or the module that stands for the global one."""
    return RandomSource(
        lambda: pickle.dumps(generator.get_state(legacy=False)),
        lambda state: generator.set_state(pickle.loads(state)),
        lambda seed: generator.seed(seed % 2**32),
    )


def of_numpy_bits(bits: numpy.random.BitGenerator) -> RandomSource:
    return RandomSource(
        lambda: pickle.dumps(bits.state), lambda state: setattr(bits, "state", pickle.loads(state))
    )


def of_python(generator: Any) -> RandomSource:
    return RandomSource(generator.getstate, generator.setstate, generator.seed)


def global_sources() -> list[RandomSource]:
    return [of_torch(torch.default_generator), of_numpy(numpy.random), of_python(random)]
