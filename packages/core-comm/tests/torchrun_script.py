"""An ordinary training script: `torchrun torchrun_script.py FOLDER BACKEND...`.

It trains under each backend in turn, since starting the processes takes most of the time.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from rankwise import comm

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 33), nn.ReLU(), nn.Linear(33, 3))


def train(model):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    for _ in range(5):
        optimiser.zero_grad()
        model(torch.randn(4, 7)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return model


for backend in sys.argv[2:]:
    dist.init_process_group(backend)
    sharded = new_model()
    for module in (sharded[0], sharded):
        fully_shard(module)
    weights = {
        "untrained": new_model().state_dict(),
        "ddp": train(nn.parallel.DistributedDataParallel(new_model())).module.state_dict(),
        "fsdp": {name: part.full_tensor() for name, part in train(sharded).state_dict().items()},
    }
    with comm.init() as c:
        c.allreduce(weights.setdefault("ranks", torch.tensor(1)))
    if dist.get_rank() == 0:
        torch.save(weights, os.path.join(sys.argv[1], backend))
    dist.destroy_process_group()
