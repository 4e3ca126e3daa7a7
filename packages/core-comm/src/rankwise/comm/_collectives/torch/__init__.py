"""`torch.distributed.init_process_group("rankwise")`: a ProcessGroup over a communicator."""

import torch.distributed as dist

from rankwise.comm._collectives.torch import monitored_barrier
from rankwise.comm._collectives.torch.process_group import NAME, RankwiseProcessGroup


def register() -> None:
    dist.Backend.register_backend(NAME, RankwiseProcessGroup, devices=["cpu"])
    monitored_barrier.allow_for(RankwiseProcessGroup)
