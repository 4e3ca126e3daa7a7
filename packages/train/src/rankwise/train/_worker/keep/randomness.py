"""The global random generators, which are kept with the user's objects."""

import random
from typing import Any

import numpy
import torch

from rankwise.train._worker.keep.capture import as_tensor

GENERATORS = "the random generators"  # as a kept object's name; no keyword has a space


class GlobalGenerators:
    def state_dict(self) -> tuple[Any, ...]:
        # Bytes go into the pickle, so all of this is one small piece of a rank's own state.
        on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        of_torch = [
            each is not None and each.numpy().tobytes() for each in (torch.get_rng_state(), on_gpu)
        ]
        return random.getstate(), numpy.random.get_state(legacy=False), *of_torch

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        of_python, of_numpy, on_cpu, on_gpu = state
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
        torch.set_rng_state(as_tensor(on_cpu))
        if on_gpu:
            torch.cuda.set_rng_state(as_tensor(on_gpu))
