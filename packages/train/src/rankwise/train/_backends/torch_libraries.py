"""Tells Accelerate and Lightning about a worker's process group, and imports neither."""

import contextlib
import os
import sys
from collections.abc import Iterator

from rankwise.comm.runtime.platform import own_devices


@contextlib.contextmanager
def informed_of_group() -> Iterator[None]:
    """Lasts as long as the group. Enter it once torchrun's variables are set."""
    # With these two, Lightning checks its `devices` against the world size.
    wanted = {"TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": os.environ["NODE_RANK"]}
    if devices := own_devices():
        wanted["ACCELERATE_TORCH_DEVICE"] = str(devices[0])
    elif os.environ["WORLD_SIZE"] != "1":
        wanted["ACCELERATE_USE_CPU"] = "true"  # or each worker would train a model of its own
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    # Lightning reads the rank at its import, which in a spare or a survivor was before now.
    if rank_zero := sys.modules.get("lightning_utilities.core.rank_zero"):
        rank_zero.rank_zero_only.rank = int(os.environ["RANK"])
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
        # Accelerate would keep the old ranks for the life of the process.
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
            state.GradientState._reset_state()
