"""The global random generators, which are kept with the user's objects."""

from typing import Any

import torch

from rankwise.comm.runtime.tensors import bytes_as_tensor
from rankwise.train._worker.generators import global_sources

GENERATORS = "the random generators"  # as a kept object's name; no keyword has a space


class GlobalGenerators:
    def state_dict(self) -> tuple[Any, ...]:
        # Bytes go into the pickle, so all of this is one small piece of a rank's own state.
        on_gpu = torch.cuda.is_initialized() and torch.cuda.get_rng_state().numpy().tobytes()
        return [source.get_state() for source in global_sources()], on_gpu

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        on_host, on_gpu = state
        for source, each in zip(global_sources(), on_host, strict=True):
            source.set_state(each)
        if on_gpu:
            torch.cuda.set_rng_state(bytes_as_tensor(on_gpu))
