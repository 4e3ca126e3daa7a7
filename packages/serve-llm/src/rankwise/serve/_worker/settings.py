"""What the engine tells a worker before it loads."""

from dataclasses import dataclass
from typing import Literal

from rankwise.comm.runtime.rendezvous import RendezvousInfo
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.sharding import ModelShard

# The interpreter is Triton's, and runs the GPU's code on CPU tensors.
Device = Literal["cpu", "cuda", "interpreter"]


@dataclass(frozen=True)
class WorkerSettings:
    """What all workers share."""

    model: ModelInfo
    device: Device
    weight_dtype: str
    cache_dtype: str
    max_length: int
    max_step_tokens: int
    max_sequences: int
    eager: bool
    dummy_weights: bool
    threads: int | None  # None: a share of the machine's cores
    quantize_to: str | None = None  # as the weights load
    keeps_floats: bool = False  # as each is in the checkpoint, and not as `weight_dtype`
    adapter_slots: int = 0
    adapter_rank: int = 0

    @property
    def quantization(self) -> str | None:
        return self.quantize_to or (None if self.dummy_weights else self.model.quantization)

    @property
    def is_native(self) -> bool:
        """Whether our CPU kernels run, which give the same bits in any batch and layout."""
        return self.device == "cpu" and not self.eager

    @property
    def widened_dtype(self) -> str | None:
        """What all weights are kept as, where the native kernels don't run."""
        if self.is_native:
            return None
        return "float32" if self.device == "cpu" else self.weight_dtype

    @property
    def logit_rows(self) -> int:
        """How many rows of logits exist at a time. Each is as wide as the vocabulary."""
        return 48 if self.device == "cpu" else 128


@dataclass(frozen=True)
class WorkerContext:
    """What is particular to one worker."""

    stage: list[ModelShard]
    tensor_rank: int
    rendezvous: RendezvousInfo | None  # for the stage's tensor group, if it has several ranks
    index_on_machine: int
    workers_on_machine: int
