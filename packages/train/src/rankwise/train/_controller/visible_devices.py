"""Sets device masks, such as CUDA_VISIBLE_DEVICES, so that a node's workers share accelerators."""

import os
from collections.abc import Mapping, Sequence

from rankwise.comm import WorkerMetadata, devices
from rankwise.comm.runtime.platform import gpu_variable, mask_update
from rankwise.train._config import env_flag

_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
# Each mask's resource, and the variable that turns its sharing on or off.
_SHARING = {
    _CUDA: ("GPU", "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES"),
    _HIP: ("GPU", "TRAIN_ENABLE_SHARE_HIP_VISIBLE_DEVICES"),
    "NEURON_RT_VISIBLE_CORES": ("neuron_cores", "TRAIN_ENABLE_SHARE_NEURON_CORES_ACCELERATOR"),
    "ASCEND_RT_VISIBLE_DEVICES": ("NPU", "TRAIN_ENABLE_SHARE_ASCEND_RT_VISIBLE_DEVICES"),
}


def shared_variables(resources: Mapping[str, float], shares_cuda: bool) -> list[str]:
    return [
        variable
        for variable, (resource, switch) in _SHARING.items()
        if resources.get(resource) and env_flag(switch, variable != _CUDA or shares_cuda)
    ]


def shared_masks(workers: Sequence[WorkerMetadata], variables: list[str]) -> list[dict[str, str]]:
    """Each worker's masks. MIG slices aren't shared: most drivers let a process use only one."""
    ids = [each for worker in workers for each in worker.accelerator_ids.get("GPU", ())]
    if any(str(each).startswith("MIG-") for each in ids):
        variables = [name for name in variables if name != _CUDA]
    masks = {name: devices.shared_visible_ids(workers, _SHARING[name][0]) for name in variables}
    return [{name: masks[name][index] for name in masks} for index in range(len(workers))]


def apply_masks(masks: dict[str, str]) -> dict[str, str]:
    """Runs in a worker, and returns the masks that it set."""
    own = {
        variable: mask
        for variable, mask in masks.items()
        if variable not in (_CUDA, _HIP) or variable == gpu_variable(os.environ)
    }
    for variable, mask in own.items():
        os.environ.update(mask_update(variable, mask.split(","), os.environ))
    return own
