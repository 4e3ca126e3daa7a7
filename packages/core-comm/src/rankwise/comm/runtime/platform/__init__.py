"""All that is particular to Linux or to a device: processes, memory, addresses, cores and GPUs."""

from rankwise.comm._native import die_with_parent, now
from rankwise.comm.devices._masks import gpu_variable, mask_update

from .cores import cpu_flags, share_of_cores, usable_cores
from .gpus import (
    Gpu,
    accelerator_ids,
    claim_gpus,
    gpu_id_in_use,
    has_gpu_driver,
    local_gpu_ids,
    own_device,
    own_devices,
)
from .limits import (
    ShortageError,
    describe_shortage,
    descriptor_limit,
    explain_shortage,
    explaining_shortages,
    open_descriptors,
    prepare_process,
    raise_if_shortage,
)
from .memory import MemoryInfo, anonymous_memory, free_memory, host_memory
from .network import LOOPBACK, Place, address_family, interface_with, join_host_port, resolve
from .processes import Process, kill_when_this_process_ends, signal_on_input
from .ray_context import connected_ray, ray_is_in_use
from .shared_memory import Segment, SegmentAddress, release_pages, whole_pages
from .signals import SignalSocket, die_by_signal, has_default_action
from .stdio import flush_c_stdout, line_buffer_c_stdout
from .tcp_state import shortest_round_trip, silent_seconds, unsent_bytes
