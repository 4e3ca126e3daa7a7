"""All that is particular to Linux or to a device: processes, memory, addresses, cores and GPUs."""

from rankwise.comm._native import die_with_parent
from rankwise.comm.devices._masks import gpu_variable, mask_update
from rankwise.comm.runtime.platform.clock import now
from rankwise.comm.runtime.platform.cores import cpu_flags, share_of_cores, usable_cores
from rankwise.comm.runtime.platform.gpus import (
    Gpu,
    accelerator_ids,
    claim_gpus,
    gpu_id_in_use,
    has_gpu_driver,
    local_gpu_ids,
    own_device,
    own_devices,
)
from rankwise.comm.runtime.platform.limits import (
    ShortageError,
    describe_shortage,
    descriptor_limit,
    explain_shortage,
    explaining_shortages,
    open_descriptors,
    prepare_process,
    raise_if_shortage,
)
from rankwise.comm.runtime.platform.memory import (
    MemoryInfo,
    anonymous_memory,
    free_memory,
    host_memory,
)
from rankwise.comm.runtime.platform.network import LOOPBACK, Place, interface_with, unsent_bytes
from rankwise.comm.runtime.platform.processes import (
    Process,
    kill_when_this_process_ends,
    signal_on_input,
)
from rankwise.comm.runtime.platform.ray_context import connected_ray, ray_is_in_use
from rankwise.comm.runtime.platform.shared_memory import (
    Segment,
    SegmentAddress,
    release_pages,
    whole_pages,
)
