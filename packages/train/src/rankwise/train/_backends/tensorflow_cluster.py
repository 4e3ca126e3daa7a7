"""The TensorFlow backend: TF_CONFIG, which MultiWorkerMirroredStrategy reads."""

import json
import os
from dataclasses import dataclass

from rankwise.comm import WorkerGroup
from rankwise.train._backends.backend import Backend, BackendConfig, call_ranks, reserve_addresses


@dataclass
class TensorflowConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return TensorflowBackend


class TensorflowBackend(Backend):
    supports_warm_restart = False

    def on_start(self, worker_group: WorkerGroup, backend_config: TensorflowConfig) -> None:
        addresses = reserve_addresses(worker_group, len(worker_group))
        arguments = [(addresses, index) for index in range(len(addresses))]
        call_ranks(worker_group, _set_tf_config, arguments)


def _set_tf_config(addresses: list[str], index: int) -> None:
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    os.environ["TF_CONFIG"] = json.dumps(config)
