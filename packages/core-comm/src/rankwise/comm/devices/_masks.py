"""Reading and writing the environment variables that hide accelerators from a process."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankwise.comm.devices._layout import WorkerMetadata, sorted_ids

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_MAX_RANGE = 65_536


def _until_invalid(entries: list[str]) -> list[str]:
    """As in CUDA, an invalid entry such as -1 or NoDevFiles ends the list."""
    valid = re.compile(r"[0-9]+|(GPU|MIG)-.+").fullmatch
    return list(itertools.takewhile(valid, entries))


def _with_ranges(entries: list[str]) -> list[str]:
    ids: list[str] = []
    for entry in entries:
        match = re.fullmatch(r"([0-9]+)(?:\s*-\s*([0-9]+))?", entry)
        if not match:
            raise ValueError(f"{entry!r} is neither an index nor a range such as 0-3")
        first, last = int(match[1]), int(match[2] or match[1])
        if not 0 <= last - first < _MAX_RANGE:
            raise ValueError(f"the range {entry} must ascend, and span under {_MAX_RANGE} ids")
        ids += map(str, range(first, last + 1))
    return ids


def _indices(entries: list[str]) -> list[str]:
    for entry in entries:
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", entry):
            raise ValueError(f"{entry!r} is not a device index")
    return entries


@dataclass(frozen=True)
class Accelerator:
    name: str
    resource: str  # Ray's resource name
    variable: str
    parse: Callable[[list[str]], list[str]]
    # Other variables that the device's runtime reads as the same mask, so they must agree.
    synonyms: tuple[str, ...] = ()


ACCELERATORS = (
    Accelerator("CUDA", "GPU", _CUDA, _until_invalid),
    Accelerator("ROCm", "GPU", _HIP, _until_invalid, synonyms=(_CUDA,)),
    Accelerator("ROCm runtime", "GPU", _ROCR, _until_invalid),
    Accelerator("Neuron", "neuron_cores", "NEURON_RT_VISIBLE_CORES", _with_ranges),
    Accelerator("TPU", "TPU", "TPU_VISIBLE_CHIPS", _indices),
    Accelerator("Ascend", "NPU", "ASCEND_RT_VISIBLE_DEVICES", _indices),
    Accelerator("Habana", "HPU", "HABANA_VISIBLE_MODULES", _indices),
    Accelerator("Intel", "GPU", "ZE_AFFINITY_MASK", _indices),
)
_BY_VARIABLE = {accelerator.variable: accelerator for accelerator in ACCELERATORS}


def visible_ids(variable: str, environ: Mapping[str, str]) -> list[str] | None:
    """The devices that the mask `variable` shows, in its order, or None if it shows all."""
    ids = _read(variable, environ)
    return _rocm_ids(ids, environ) if variable == _HIP else ids


def gpu_variable(environ: Mapping[str, str]) -> str:
    """Ray sets HIP's variable in a worker whose GPUs are AMD's."""
    return _HIP if _HIP in environ else _CUDA


def _read(variable: str, environ: Mapping[str, str]) -> list[str] | None:
    accelerator = _accelerator(variable)
    if variable not in environ:
        return None
    text = environ[variable].strip().removesuffix(",")
    try:
        return accelerator.parse([entry.strip() for entry in text.split(",")] if text else [])
    except ValueError as error:
        raise ValueError(f"{variable}={environ[variable]!r}: {error}") from None


def _rocm_ids(hip: list[str] | None, environ: Mapping[str, str]) -> list[str] | None:
    """HIP also reads CUDA's variable, and its indices count among the devices that ROCR shows."""
    cuda, runtime = _read(_CUDA, environ), _read(_ROCR, environ)
    if hip is not None and cuda is not None and hip != cuda:
        raise _conflict(_HIP, _CUDA, environ, "both select ROCm devices")
    variable, ids = (_HIP, hip) if hip is not None else (_CUDA, cuda)
    if runtime is None:
        return ids
    if ids is None:
        return [str(index) for index in range(len(runtime))]
    if any(each.isdecimal() and int(each) >= len(runtime) for each in ids):
        reason = f"the first counts from 0 among the {len(runtime)} that the second leaves"
        raise _conflict(variable, _ROCR, environ, reason)
    return ids


def _conflict(first: str, second: str, environ: Mapping[str, str], reason: str) -> ValueError:
    return ValueError(
        f"{first}={environ[first]!r} conflicts with {second}={environ[second]!r}: {reason}; "
        "unset one of them"
    )


def mask_update(
    variable: str, ids: Iterable[str | int], environ: Mapping[str, str]
) -> dict[str, str]:
    """What to set in `environ` so that exactly `ids` are visible, in that order."""
    synonyms = [name for name in _accelerator(variable).synonyms if name in environ]
    return dict.fromkeys([variable, *synonyms], ",".join(map(str, ids)))


def shared_visible_ids(workers: Sequence[WorkerMetadata], accelerator: str) -> list[str]:
    """Each worker's mask, when the workers of a node are to see all of each other's devices.

    `accelerator` is Ray's resource name, such as "GPU".
    """
    by_node: defaultdict[str, list[str | int]] = defaultdict(list)
    for index, worker in enumerate(workers):
        if not worker.accelerator_ids.get(accelerator):
            raise ValueError(
                f"worker {index} (pid {worker.pid} on {worker.hostname}) has no {accelerator}; "
                "ask for it in resources_per_worker"
            )
        by_node[worker.node_id] += worker.accelerator_ids[accelerator]
    return [",".join(sorted_ids(by_node[worker.node_id])) for worker in workers]


def device_indices(own_ids: Iterable[str | int], visible: Sequence[str] | None) -> list[int]:
    """The N of `cuda:N` for each of `own_ids`, under a mask that shows `visible`."""
    own = [str(each) for each in own_ids]
    for each in own:
        if not (each.isdecimal() if visible is None else each in visible):
            raise ValueError(f"device {each} is not among the visible devices, {visible}")
    return [int(each) if visible is None else visible.index(each) for each in own]


def _accelerator(variable: str) -> Accelerator:
    if variable not in _BY_VARIABLE:
        raise ValueError(f"{variable} is not a device mask; these are: {', '.join(_BY_VARIABLE)}")
    return _BY_VARIABLE[variable]
