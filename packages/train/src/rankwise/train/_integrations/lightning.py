"""Lightning's Trainer in a training function. The one place that imports Lightning."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from rankwise.train._backends.torch_group import get_device
from rankwise.train._data.shards import DatasetShard
from rankwise.train._integrations.checkpoints import find_uploaders, report_folder
from rankwise.train._worker import session
from rankwise.train._worker.api import CheckpointUploadMode, get_context

try:
    from lightning.fabric.plugins.environments.lightning import LightningEnvironment
    from lightning.pytorch import Callback, LightningModule, Trainer, accelerators, strategies
    from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"this needs Lightning ({error}); run `pip install lightning` (the lightning extra of "
        "rankwise-train)",
        name=error.name,
    ) from error


class RayLightningEnvironment(LightningEnvironment):
    """Gives Lightning the run's ranks, whatever the Trainer's `devices` and `num_nodes` say."""

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass

    def teardown(self) -> None:
        """Keeps WORLD_SIZE, which the base class deletes."""


class _WorkerStrategy(strategies.ParallelStrategy):
    """Makes a strategy use the worker's own process, device, ranks and process group."""

    @property
    def root_device(self) -> torch.device:
        is_on_cpu = isinstance(self.accelerator, accelerators.CPUAccelerator)
        return torch.device("cpu") if is_on_cpu else get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _configure_launcher(self) -> None:
        """Lightning calls this once it has given the strategy all its parts."""
        self._launcher = None
        if not isinstance(self.cluster_environment, RayLightningEnvironment):
            self.cluster_environment = RayLightningEnvironment()
            self.set_world_ranks()  # type: ignore[attr-defined]

    def setup_environment(self) -> None:
        if not dist.is_initialized():
            raise RuntimeError(f"{type(self).__name__} needs a TorchTrainer's process group")
        is_on_cpu = self.root_device.type == "cpu"
        if is_on_cpu and isinstance(self.accelerator, accelerators.CUDAAccelerator):
            raise RuntimeError(
                "Lightning chose a GPU, and this worker was given none; set use_gpu=True in the "
                "ScalingConfig, or accelerator='cpu' in the Trainer"
            )
        if is_on_cpu and isinstance(self, strategies.FSDPStrategy):
            raise RuntimeError(
                f"{type(self).__name__} needs a GPU on every worker; set use_gpu=True in the "
                "ScalingConfig, or use RayDDPStrategy"
            )
        super().setup_environment()
        # Lightning's SIGTERM handler starts a broadcast on one rank alone, and exits unsaved.
        assert self.lightning_module is not None
        signals = self.lightning_module.trainer._signal_connector
        vars(signals)["register_signal_handlers"] = _do_nothing

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """`log(sync_dist=True)` averages its batch size, and only NCCL averages integers."""
        reduce = super().reduce  # type: ignore[safe-super]
        is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("avg", "mean")
        if not (is_mean and isinstance(tensor, torch.Tensor)) or tensor.is_floating_point():
            return reduce(tensor, group, reduce_op)
        total: Any = reduce(tensor, group, "sum")
        return total.div_(dist.get_world_size(group), rounding_mode="trunc")

    def process_dataloader(self, dataloader: Any) -> object:
        shard = getattr(dataloader, "dataset", None)
        batches = getattr(dataloader, "batch_sampler", None)
        sampler = getattr(dataloader if batches is None else batches, "sampler", None)
        if isinstance(shard, DatasetShard) and isinstance(sampler, DistributedSampler):
            _read_whole_shard(sampler, shard, self.world_size)
        return super().process_dataloader(dataloader)


def _do_nothing() -> None:
    pass


def _read_whole_shard(sampler: Any, shard: Any, world_size: int) -> None:
    """Keeps Lightning's sampler from dividing a rank's part again. It still evens the ranks out."""
    padding = math.ceil(len(shard.dataset) / world_size) - len(shard)
    is_predicting = isinstance(sampler, UnrepeatedDistributedSampler)
    sampler.num_replicas, sampler.rank = 1, 0
    sampler.num_samples = len(sampler.dataset) + (0 if is_predicting else padding)
    sampler.total_size = sampler.num_samples


class RayDDPStrategy(_WorkerStrategy, strategies.DDPStrategy):
    """Takes DDPStrategy's arguments. The backend and the timeout are TorchConfig's."""


class RayFSDPStrategy(_WorkerStrategy, strategies.FSDPStrategy):
    """Takes FSDPStrategy's arguments, and needs GPUs."""


class RayDeepSpeedStrategy(_WorkerStrategy, strategies.DeepSpeedStrategy):
    """Takes DeepSpeedStrategy's arguments, and needs GPUs and DeepSpeed."""


def prepare_trainer(trainer: Trainer) -> Trainer:
    """Fits a parallel strategy of Lightning's own to the workers. Returns the same object."""
    strategy = trainer.strategy
    if not isinstance(strategy, strategies.ParallelStrategy):
        _check_is_distributed(trainer)
    elif not isinstance(strategy, _WorkerStrategy):
        strategy.__class__ = type(type(strategy).__name__, (_WorkerStrategy, type(strategy)), {})
        strategy._configure_launcher()
    return trainer


def _check_is_distributed(trainer: Trainer) -> None:
    is_parallel = isinstance(trainer.strategy, strategies.ParallelStrategy)
    may_be_several = session.current().assignment.max_world_size > 1
    if trainer.world_size != get_context().get_world_size() or (may_be_several and not is_parallel):
        raise RuntimeError(
            f"this {type(trainer.strategy).__name__} doesn't span the run's workers; give the "
            "Trainer strategy=RayDDPStrategy()"
        )


class LightningReportCallback(Callback):
    """Reports the logged metrics, "epoch" and "step" with a checkpoint, at the end of every
    `checkpoint_frequency`-th epoch, and of any epoch after a SIGTERM."""

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: bool = False,
        checkpoint_frequency: int = 1,
    ) -> None:
        if validation:
            raise ValueError(
                "validation, Ray Train's checking of checkpoints in a task of their own, is not "
                "supported; give trainer.fit a validation loader"
            )
        if type(checkpoint_frequency) is not int:
            raise TypeError(f"checkpoint_frequency must be an int, not {checkpoint_frequency!r}")
        if checkpoint_frequency < 1:
            raise ValueError(f"checkpoint_frequency must be at least 1, not {checkpoint_frequency}")
        self.checkpoint_upload_mode = CheckpointUploadMode(
            checkpoint_upload_mode or CheckpointUploadMode.SYNC
        )
        self.checkpoint_frequency = checkpoint_frequency

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _check_is_distributed(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        context = get_context()
        if not context.is_preempted() and (trainer.current_epoch + 1) % self.checkpoint_frequency:
            return
        metrics = trainer.callback_metrics | {
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
        }
        # Sharded strategies write to rank 0's path on every node.
        made = tempfile.mkdtemp(prefix="checkpoint-") if trainer.is_global_zero else ""
        folder = Path(trainer.strategy.broadcast(made))
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            trainer.save_checkpoint(folder / self.CHECKPOINT_NAME, weights_only=False)
            report_folder(metrics, folder, find_uploaders(folder), mode=self.checkpoint_upload_mode)
        finally:
            if context.get_local_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
