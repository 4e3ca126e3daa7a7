"""Hugging Face's Trainer in a training function. The one place where train imports transformers."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from rankwise.train._data.shards import DatasetShard
from rankwise.train._errors import StorageError
from rankwise.train._integrations.checkpoints import find_uploaders, report_folder
from rankwise.train._worker.api import get_context

try:
    import accelerate  # noqa: F401
    from transformers import (
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"this needs transformers and Accelerate ({error}); run "
        "`pip install transformers accelerate` (the transformers extra of rankwise-train)",
        name=error.name,
    ) from error

T = TypeVar("T", bound=Trainer)


class TransformersReportCallback(TrainerCallback):
    """Reports each checkpoint that the Trainer saves, with the last value of each logged metric.

    After a SIGTERM it has the Trainer save at the end of the step.
    """

    CHECKPOINT_NAME = "checkpoint"

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _check_is_distributed(args)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.save_strategy != "no" and get_context().is_preempted():
            control.should_save = True

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Not the folder with the highest step, which may be from before a recovery.
        folder = Path(str(args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        uploaders = find_uploaders(folder)
        if TRAINER_STATE_NAME not in uploaders:
            raise StorageError(
                f"{folder} is gone; save_total_limit deletes it if output_dir holds another run's "
                "later checkpoints, so give each run an output_dir of its own"
            )
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        report_folder(metrics, folder, uploaders, subfolder=self.CHECKPOINT_NAME)


def prepare_trainer(trainer: T) -> T:
    """Lets the Trainer read what `get_dataset_shard` gives. Returns the same object."""
    _check_is_distributed(trainer.args)
    if not isinstance(trainer, _ShardReader):
        trainer.__class__ = type(type(trainer).__name__, (_ShardReader, type(trainer)), {})
    return trainer


def _check_is_distributed(args: TrainingArguments) -> None:
    workers = get_context().get_world_size()
    if args.world_size != workers:
        raise RuntimeError(
            f"the Trainer counts {args.world_size} of the {workers} workers, so each would train "
            "a model of its own; run it in a TorchTrainer, and on CPUs give its TrainingArguments "
            "use_cpu=True"
        )


class _ShardReader(Trainer):
    """Keeps Accelerate from dividing a rank's part among the ranks again."""

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        if hasattr(dataset, "iter_torch_batches"):
            raise TypeError(
                f"the Trainer can't read a {type(dataset).__name__}; give it "
                "get_dataset_shard(name).iter_torch_batches(batch_size=...)"
            )
        if type(dataset).__module__.startswith("ray.data."):
            return DataLoader(_Batches(dataset), batch_size=None, collate_fn=lambda batch: batch)
        # The Trainer's own division gives all ranks equally many batches, and can be resumed.
        whole = dataset.dataset if isinstance(dataset, DatasetShard) else dataset
        return super()._get_dataloader(whole, *args, **kwargs)


class _Batches(IterableDataset[Any]):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)
